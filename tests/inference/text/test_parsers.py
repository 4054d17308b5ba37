import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inference.interface.errors import SequenceError
from inference.interface.params import SamplingParams
from inference.text.formats import FORMATS
from inference.text.parsers import MarkerParser
from inference.text.template_parser import TemplateParser
from requests_app.lifecycle.outputs import OutputDelta

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]
ARGUMENTS = '{"a": 1.10, "note": "} </tool_call>"}'
CALL = f'{{"name": "add", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
LLAMA = f'{{"name": "add", "parameters": {ARGUMENTS}}}'
TEMPLATE = {
    "start_anchor": "<|assistant|>",
    "fields": {
        "thinking": {"open": "[think]", "close": "[/think]"},
        "tool_calls": {
            "open_pattern": r"\[call (?P<name>\w+)\]",
            "close": "[/call]",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


def read(parser, text, cuts, ending):
    """The reasoning, content, calls' arguments, cut call and finish reason, with the text fed in these lengths."""
    pieces, reason = [], None
    while not reason:
        size = cuts[len(pieces) % len(cuts)]
        now, text = text[:size], text[size:]
        content, marks, reason = parser.read(now, None if text else ending)
        pieces.append((content, marks))
    delta = OutputDelta.of(pieces)
    assert [(call["index"], call["name"]) for call in delta.calls] == [(i, "add") for i in range(len(delta.calls))]
    return delta.reasoning, delta.text, [call["arguments"] for call in delta.calls], delta.call_text, reason


@pytest.mark.parametrize(
    ("options", "text", "ending", "expected"),
    [
        ({}, " a < b \n", "stop", ("", " a < b \n", [], "", "stop")),
        ({}, f"Sure.\n{TAGGED}\n{TAGGED}\n", "stop", ("", "Sure.", [ARGUMENTS] * 2, "", "tool_calls")),
        ({"parallel_tool_calls": False}, TAGGED * 2, "stop", ("", "", [ARGUMENTS], "", "tool_calls")),
        ({}, f"<tool_call>{CALL}", "stop", ("", "", [ARGUMENTS], "", "tool_calls")),
        ({}, f"{TAGGED}{TAGGED[:30]}", "length", ("", "", [ARGUMENTS], TAGGED[:30], "length")),
        ({}, "<tool_call>add(1)</tool_call>", "stop", ("", "<tool_call>add(1)</tool_call>", [], "", "stop")),
        ({}, f"{LLAMA}; {LLAMA}", "stop", ("", "", [ARGUMENTS] * 2, "", "tool_calls")),
        ({"schema": {}}, f"[ {CALL},\n{CALL}]", "stop", ("", "", [ARGUMENTS] * 2, "", "tool_calls")),
        ({}, '{"name": "Ana"} is JSON', "stop", ("", '{"name": "Ana"} is JSON', [], "", "stop")),
        (
            {},
            '<tool_call>[{"name": "add"}, {"name": "add"}]</tool_call>',
            "stop",
            ("", "", ["{}"] * 2, "", "tool_calls"),
        ),
        ({"must_call": True}, '[{"na', "length", ("", "", [], '[{"na', "length")),
        ({}, f'[{CALL}, {{"na', "length", ("", "", [ARGUMENTS], '{"na', "length")),
        ({"schema": {}}, CALL, "stop", ("", CALL, [], "", "stop")),
        ({}, "[1, 2]", "stop", ("", "[1, 2]", [], "", "stop")),
        ({"tools": []}, TAGGED, "stop", ("", TAGGED, [], "", "stop")),
        ({}, f"<think>\nHm. {TAGGED}\n</think>\n\nNo.", "stop", (f"Hm. {TAGGED}", "No.", [], "", "stop")),
        ({"thinking": "open"}, f"Hm.</think>{TAGGED}", "stop", ("Hm.", "", [ARGUMENTS], "", "tool_calls")),
        ({"thinking": "open", "tools": []}, "Hm.</think>\n[]", "stop", ("Hm.", "[]", [], "", "stop")),
        ({"thinking": "open"}, "Hm </thi", "length", ("Hm </thi", "", [], "", "length")),
        ({}, "Write <think> first.", "stop", ("", "Write <think> first.", [], "", "stop")),
    ],
)
@given(cuts=st.lists(st.sampled_from([1, 2, 3, 7, 999]), min_size=1, max_size=4))
@settings(settings.get_profile("seeded"), max_examples=20)
def test_a_reply_is_split_the_same_however_it_arrives(options, text, ending, expected, cuts):
    params = SamplingParams(**{"tools": TOOLS, "thinking": "possible"} | options)
    assert read(MarkerParser(params, FORMATS["hermes"]), text, cuts, ending) == expected


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize(
    ("prompt", "text", "ending", "expected"),
    [
        (
            "[think]",
            'Hm.[/think] Yes.[call add]{"a": "2"}[/call]',
            "stop",
            ("Hm.", "Yes.", ['{"a": 2}'], "", "tool_calls"),
        ),
        ("", '[call add]{"a": 2', "length", ("", "", [], '{"a": 2', "length")),
    ],
)
def test_a_models_own_response_template_is_followed(prompt, text, ending, expected, size):
    parser = TemplateParser(SamplingParams(tools=TOOLS), TEMPLATE, f"Hi<|assistant|>{prompt}")
    assert read(parser, text, [size], ending) == expected


def test_a_call_that_its_template_cannot_read_becomes_content():
    parser = TemplateParser(SamplingParams(tools=TOOLS), TEMPLATE, "<|assistant|>")
    _, content, calls, cut, reason = read(parser, "So [[call add]two[/call] more", [1], "stop")
    assert (content, calls, cut, reason) == ("So [[call add]two[/call] more", [], "", "stop")


def test_a_prompt_that_its_template_cannot_read_is_the_requests_own_fault():
    with pytest.raises(SequenceError):
        TemplateParser(SamplingParams(tools=TOOLS), TEMPLATE, "<|assistant|>[call add]two[/call]")
