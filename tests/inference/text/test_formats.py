"""Each family's tool calls and thinking: how they are recognized, read, and held to a strict tool's schema."""

import json
import random
from functools import cache

import jsonschema
import pytest
from tokenizers import Tokenizer

from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.card import ModelCard
from inference.interface.errors import SequenceError
from inference.interface.params import SamplingParams
from inference.text.arguments import as_json
from inference.text.conversations import adapt
from inference.text.formats import FORMATS
from inference.text.processor import ProcessorFactory
from requests_app.admission.tools import Tool, ToolChoice, ToolSet, params_for
from requests_app.lifecycle.outputs import OutputDelta
from tests.harness import templates
from tests.harness.schemas import strict
from tests.inference.text.test_grammar import BYTES, END
from tests.inference.text.test_templates import template

FAMILIES = {
    "hermes": "qwen2_5 qwen3 qwen3_instruct_2507 qwen3_thinking_2507 qwen3_vl",
    "qwen3_coder": "qwen3_coder qwen3_5_think qwen3_5_nothink qwen3_6 qwen3_8 nemotron_3_nano",
    "glm": "glm4moe glm4_7 glm5",
    "harmony": "gptoss",
    "mistral": "mistral_medium_3_5 mistral_large_4",
    "deepseek": "deepseek_r1_distill deepseekv3 deepseekv3_v5 deepseekv4_1_flash",
    "llama": "llama3_1 llama3_2",
    "gemma4": "gemma4 gemma4_v3 gemma4_v5 gemma4_v10",
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "zip": {"type": "string", "maxLength": 6},
        "count": {"type": "integer"},
        "on": {"type": "boolean"},
        "place": {"$ref": "#/$defs/Place"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["code", "count"],
    "$defs": {"Place": strict(tags={"type": "array", "items": {"type": "string"}})},
}
ARGUMENTS = {
    "code": '    if a < b:\n        print("</tool_call> é")\n',
    "zip": "01234",
    "count": 12345678901234567890,
    "on": True,
    "place": {"tags": ["}", "]"]},
    "note": None,
}
# Forms that models write, and that no template in trl does.
CALLS = [
    ("hermes", '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'),
    ("llama", '<|python_tag|>{"name": "add", "parameters": {"a": 1}}'),
    ("qwen3_coder", "<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"),
    ("qwen3_coder", "<tool_call>\n<function=add>\n<parameter=a>\n1\n</function>\n</tool_call>"),
    ("qwen3_coder", '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'),
    ("gemma4", '<|tool_call>call:add{ <|"|>a<|"|>: 1 }<tool_call|>'),
    ("gemma4", '<|tool_call>call:add{"a": 1}'),
    ("glm", "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"),
    ("mistral", '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}, "id": "abcdefghi"}]'),
    ("mistral", '[TOOL_CALLS]add[CALL_ID]abcdefghi[ARGS]{"a": 1}'),
    ("deepseek", '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>add<｜tool▁sep｜>{"a": 1}<｜tool▁call▁end｜>'),
    (
        "deepseek",
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="add">\n<｜DSML｜parameter name="a" string="false">1'
        "</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    ),
    (
        "harmony",
        '<|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}<|call|>',
    ),
]


@cache
def factory(name, has_special_markers=False):
    """Its tokenizer has a token for each byte, and perhaps one for each marker, as the family's own has."""
    tokenizer = Tokenizer.from_str(BYTES.to_str())
    if has_special_markers:
        tokenizer.add_special_tokens([m for m in FORMATS[name].markers if m[-1] in ">]" and "DSML" not in m])
    card = ModelCard(9999, tokenizer.get_vocab_size(), [END], {}, None, {}, [], response_format=name)
    return ProcessorFactory(tokenizer, card)


def start(made, tools, pieces=(), choice=ToolChoice(), **more):  # noqa: B008
    params = SamplingParams(is_reply=True, **params_for(ToolSet({t.name: t for t in tools}), choice, None), **more)
    return made.create(EngineRequest("a", [[0]], params, [OpenChoice(0, list(pieces), len(pieces))]))[0]


def merged(outputs):
    delta = OutputDelta.of((output.texts[0], output.marks[0]) for output in outputs)
    return delta.reasoning, delta.text, [(call["name"], json.loads(call["arguments"])) for call in delta.calls]


def follow(processor, made, text):
    """Feeds the text, and checks that any grammar allows each of its tokens."""
    outputs = []
    for token in made.tokenizer.encode(text).ids:
        assert processor.grammar is None or processor.grammar.allowed()[token], made.tokenizer.decode([token], False)
        outputs.append(processor.append(token))
    return outputs


def reply_written_by(name, arguments):
    """What a model of this family writes for a call, as its own template shows."""
    call = {"id": "abcdefghi", "function": {"name": "run", "arguments": arguments}}
    turns = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    rendered = template(name).render(*adapt(turns, [], template(name).abilities), {}, "closed").partition("QUESTION")[2]
    reply_format = FORMATS[template(name).response_format]
    openers = [*(syntax.opener for syntax in reply_format.syntaxes), *reply_format.skipped, '{"name"']
    reply = rendered[min(rendered.index(opener) for opener in openers if opener in rendered) :]
    for end in "<|im_end|>", "<|eot_id|>", "</s>", "<｜end▁of▁sentence｜>", "<turn|>", "<|tool_response>":
        reply = reply.partition(end)[0]
    return reply


@pytest.mark.parametrize(("family", "name"), [(f, name) for f, names in FAMILIES.items() for name in names.split()])
@pytest.mark.parametrize("has_special_markers", [False, True])
def test_calls_are_read_back_as_their_template_wrote_them(family, name, has_special_markers):
    assert template(name).response_format == family
    made, text = factory(family, has_special_markers), reply_written_by(name, ARGUMENTS)
    processor = start(made, [Tool("run", "", PARAMETERS)])
    outputs = [*follow(processor, made, text * 2), processor.append(END)]
    assert (merged(outputs), outputs[-1].finish_reason) == (("", "", [("run", ARGUMENTS)] * 2), "tool_calls")


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "lfm2_v2", "olmo3_instruct", "inkling"])
def test_a_template_with_no_calls_or_with_a_syntax_of_its_own_has_no_format(name):
    assert name in templates.NAMES and template(name).response_format is None


@pytest.mark.parametrize(("family", "text"), CALLS)
def test_other_ways_to_write_a_call_are_read_too(family, text):
    processor = start(factory(family), [Tool("add", "", strict(a={"type": "integer"}))])
    assert merged([*follow(processor, factory(family), text), processor.append(END)]) == ("", "", [("add", {"a": 1})])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3_coder", "<think>\nHm.\n</think>\n\nYes."),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Yes."),
        ("mistral", "[THINK]Hm.[/THINK]Yes."),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."),
    ],
)
@pytest.mark.parametrize("has_special_markers", [False, True])
def test_thinking_is_kept_apart_and_counted(family, text, has_special_markers):
    made = factory(family, has_special_markers)
    processor = start(made, [], thinking="possible")
    outputs = [*follow(processor, made, text), processor.append(END)]
    assert merged(outputs) == ("Hm.", "Yes.", [])
    assert [output.reasoning_tokens for output in outputs if "reasoning" in (output.marks[0] or {})] == [1] * 3
    assert sum(output.reasoning_tokens for output in outputs[-5:]) == 0


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "007", '"007"'),
        ({"type": "string"}, '"quoted"', '"\\"quoted\\""'),
        ({"type": "string"}, "null", '"null"'),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": "number"}, "1.10", "1.10"),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "boolean"}, "True", "true"),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1]", "[1]"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "12", '"12"'),
        ({"$ref": "#/properties/a"}, "12", "12"),
        ({}, "a word", '"a word"'),
    ],
)
def test_a_bare_argument_gets_the_type_that_its_schema_gives(schema, text, expected):
    assert as_json(text, "a", {"properties": {"a": schema}}, is_held=False) == expected


@pytest.mark.parametrize("name", [names.split()[-1] for names in FAMILIES.values()] + ["glm4moe", "deepseekv3"])
@pytest.mark.parametrize("has_special_markers", [False, True])
def test_a_strict_tools_grammar_allows_what_the_template_writes(name, has_special_markers):
    made = factory(template(name).response_format, has_special_markers)
    arguments = ARGUMENTS | {"code": "  a < b\n", "on": False} if "nemotron" not in name else {"code": "", "count": 1}
    processor = start(made, [Tool("run", "", PARAMETERS, is_strict=True), Tool("other", "", {})])
    outputs = [*follow(processor, made, reply_written_by(name, arguments)), processor.append(END)]
    assert merged(outputs) == ("", "", [("run", arguments)])
    assert [json.loads(check.text) for output in outputs for check in output.checks] == [arguments]


def test_gemmas_grammar_takes_a_schema_that_refers_to_itself_and_a_tool_that_has_none():
    node = {"type": "object", "properties": {"below": {"type": "array", "items": {"$ref": "#/$defs/Node"}}}}
    tools = [Tool("run", "", node | {"$defs": {"Node": node}}, is_strict=True), Tool("other", "", {})]
    text = '<|tool_call>call:run{below:[{},{below:[]}]}<tool_call|><|tool_call>call:other{a:<|"|><b<|"|>}<tool_call|>'
    for made in factory("gemma4"), factory("gemma4", True):
        calls = merged(follow(start(made, tools), made, text))[2]
        assert calls == [("run", {"below": [{}, {"below": []}]}), ("other", {"a": "<b"})]


SMALL = strict(
    city={"enum": ["Paris", "Zürich"]},
    day={"type": "string", "format": "date"},
    word={"type": ["string", "null"], "maxLength": 3},
    count={"type": "integer", "minimum": 1, "maximum": 9},
)


@pytest.mark.parametrize(
    ("family", "opener"),
    [(name, syntax.opener) for name, known in FORMATS.items() for syntax in known.syntaxes[:2]]
    + [("llama", '{"name": "run"')],
)
def test_whatever_a_model_picks_after_the_opener_makes_a_valid_call_also_after_a_restart(family, opener):
    made, tools = factory(family, True), [Tool("run", "", SMALL, is_strict=True), Tool("other", "", {})]
    only = ToolChoice("auto", ["run"], is_single=True)
    for seed in range(3):
        rng, processor = random.Random(seed), start(made, tools, choice=only)
        outputs = follow(processor, made, opener)
        while not processor.finish_reason:
            if rng.random() < 0.1:
                processor = start(made, tools, [output.tokens[0] for output in outputs], only)
                processor.prepare(len(outputs))
            outputs.append(processor.append(int(rng.choice(processor.grammar.allowed().nonzero()[0]))))
        [(name, arguments)] = merged(outputs)[2]
        assert name == "run"
        jsonschema.validate(arguments, SMALL)


def test_text_and_thinking_are_free_and_a_call_that_escapes_its_grammar_is_still_checked():
    made, tools = factory("hermes"), [Tool("run", "", SMALL, is_strict=True), Tool("other", "", {})]
    processor = start(made, tools, choice=ToolChoice("auto", ["run"]), thinking="possible")
    follow(processor, made, "<think><tool_call>?</think>Any text.")
    assert not processor.grammar.constrains
    processor.append_text('<tool_call>{"arguments": {}, ', 1)
    assert processor.grammar.allowed().all() and not processor.grammar.constrains
    assert [check.text for check in processor.append_text('"name": "run"}</tool_call>', 1).checks] == ["{}"]
    with pytest.raises(SequenceError, match="may not call: other"):
        processor.append_text('<tool_call>{"name": "other"}</tool_call>', 1)
