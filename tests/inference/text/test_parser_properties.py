"""Whatever a model writes, the reply parsers give a result, and the same one wherever the text is cut."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from inference.interface.card import THINK_TAGS
from inference.interface.params import SamplingParams
from inference.text.formats import FORMATS, HERMES
from inference.text.harmony import HarmonyParser
from inference.text.parsers import MarkerParser
from inference.text.template_parser import TemplateParser
from requests_app.lifecycle.outputs import OutputDelta
from tests.inference.text.test_formats import CALLS
from tests.inference.text.test_parsers import CALL, LLAMA, TAGGED, TEMPLATE, TOOLS

JSON_PARTS = ['{"name": "add"', '{"name": "other"}', ', "arguments": ', '{"a": 1}', '"{}"', "NaN", "1e999", *'{}[]",;']
SPACES = [" ", "\n", " " * 150]
MARKER_PARTS = [
    *THINK_TAGS,
    HERMES.opener,
    HERMES.closer,
    CALL,
    LLAMA,
    TAGGED,
    "<",
    "</",
    "<tool",
    '{"type": "function"',
]
TEMPLATE_PARTS = ["[think]", "[/think]", "[call add]", "[/call]", '[call add]{"a": 2}[/call]', "[call ", "[/"]

endings = st.sampled_from(["stop", "length"])
cuts = st.lists(st.integers(0, 12), min_size=1, max_size=6).filter(any)
options = st.builds(
    SamplingParams,
    tools=st.sampled_from([TOOLS, []]),
    thinking=st.sampled_from([None, "open", "possible"]),
    parallel_tool_calls=st.booleans(),
    must_call=st.booleans(),
    schema=st.sampled_from([None, {}]),
)


def replies(parts):
    return st.lists(st.sampled_from(parts + JSON_PARTS + SPACES) | st.text(max_size=3), max_size=10).map("".join)


def parse(parser, text, sizes, ending):
    pieces, reason = [], None
    while not reason:
        size = sizes[len(pieces) % len(sizes)]
        now, text = text[:size], text[size:]
        content, marks, reason = parser.read(now, None if text else ending)
        pieces.append((content, marks))
    delta = OutputDelta.of(pieces)
    for index, call in enumerate(delta.calls):
        assert call["index"] == index
        assert isinstance(json.loads(call["arguments"]), dict)
    return delta.reasoning, delta.text, delta.calls, delta.call_text, reason


@given(options, replies(MARKER_PARTS), cuts, endings)
@example(SamplingParams(tools=TOOLS), f"{CALL}<tool_call>", [1], "stop")
@settings(settings.get_profile("seeded"), max_examples=500)
def test_any_reply_with_markers_is_split_the_same_wherever_it_is_cut(params, text, sizes, ending):
    whole = parse(MarkerParser(params, FORMATS["hermes"]), text, [len(text)], ending)
    assert parse(MarkerParser(params, FORMATS["hermes"]), text, sizes, ending) == whole
    reasoning, content, calls, cut_call, _ = whole
    if not calls and not params.thinking:  # only white space may be dropped
        assert (reasoning, "".join((content + cut_call).split())) == ("", "".join(text.split()))


@pytest.mark.parametrize("name", FORMATS)
@given(options, st.data(), cuts, endings)
@settings(settings.get_profile("seeded"), max_examples=120)
def test_any_reply_in_a_familys_format_is_split_the_same_wherever_it_is_cut(name, params, data, sizes, ending):
    reply_format, kind = FORMATS[name], HarmonyParser if name == "harmony" else MarkerParser
    calls = [call for family, call in CALLS if family == name]
    halves = [half for call in calls for half in (call[: len(call) // 2], call[len(call) // 2 :])]
    text = data.draw(replies([*reply_format.markers, *calls * 3, *halves, "analysis", "assistant"]))
    whole = parse(kind(params, reply_format), text, [len(text)], ending)
    assert parse(kind(params, reply_format), text, sizes, ending) == whole


@given(options, replies(TEMPLATE_PARTS), cuts, endings)
@settings(settings.get_profile("seeded"), max_examples=300)
def test_any_reply_under_a_response_template_is_split_the_same_wherever_it_is_cut(params, text, sizes, ending):
    whole = parse(TemplateParser(params, TEMPLATE, "<|assistant|>"), text, [len(text)], ending)
    assert parse(TemplateParser(params, TEMPLATE, "<|assistant|>"), text, sizes, ending) == whole
