"""A constrained output is checked, whatever the upstream did or did not enforce."""

import json

import pytest

from inference.text import checks
from inference.text.validation import find_mismatch
from requests_app.admission.schemas import for_tool_calls
from tests.harness.scripted_upstream import ScriptedUpstream, finish, text, tokens

FIVES = {"type": "object", "properties": {"n": {"type": "integer", "multipleOf": 5}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": FIVES}} for name in ("add", "count")]


def call(n, name="count"):
    return json.dumps({"name": name, "arguments": {"n": n}})


def must_call(most=None):
    schema = for_tool_calls(TOOLS, most, None)
    return {"schema": schema, "tools": TOOLS, "is_reply": True, "must_call": True, "parallel_tool_calls": not most}


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"multipleOf": 0.01}, "19.99", "19.991"),
        ({"minimum": 0.5}, "0.5", "0.49999999999999999999"),
        ({"maximum": 5}, "5", "1e999"),
        ({"type": "number"}, "1", "NaN"),
        ({"pattern": r"^\d+$"}, '"12"', '"١٢"'),
        ({"pattern": r"^\p{L}+$"}, '"é"', r'"é\n"'),
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"items": [{"type": "string"}], "additionalItems": False}, '["a"]', '["a", 1]'),
        ({"required": ["a", "a"], "description": None, "examples": "x"}, '{"a": 1}', "{}"),
        ({"properties": {"title": {"const": {"title": 1}}}}, '{"title": {"title": 1}}', '{"title": {}}'),
        ({"definitions": {"a[b]": {"type": "string"}}, "$ref": "#/definitions/a[b]"}, '"a"', "1"),
        ({}, " {}\n", "{} and more"),
    ],
)
def test_keywords_mean_what_the_standard_says(schema, right, wrong):
    assert find_mismatch(schema, right, may_be_cut=False) is None
    assert find_mismatch(schema, wrong, may_be_cut=False)


def test_a_reference_is_never_fetched():
    with ScriptedUpstream() as server:
        server.is_down = True
        with pytest.raises(Exception, match="not allowed"):
            find_mismatch({"$ref": server.url}, "1", may_be_cut=False)
        server.shutdown()
    assert server.refused_probes == 0


@pytest.mark.parametrize("kind", ["llamacpp", "vllm"])
def test_an_output_that_does_not_match_fails_before_it_is_seen_to_end(rig_for, tokenizer, kind):
    rig = rig_for(kind)

    def script(answer):
        return tokens([*tokenizer.encode(answer).ids, 2]) if kind == "vllm" else text(answer) + finish(2)

    rig.upstream.play(script('{"n": 7}'), script('{"n": 10}'))
    failure = rig.run(schema=FIVES)
    assert (failure.kind, failure.code) == ("final", "upstream_error")
    assert failure.message.endswith("does not match the schema: at /n, 7 is not a multiple of 5.")
    assert not any(output.finish_reason for output in rig.outputs.values())
    assert rig.run(schema=FIVES).finish_reason == "stop"


def test_a_resumed_output_is_checked_whole(rig_for):
    rig = rig_for()
    rig.upstream.play(text('{"n": 1', "1}") + finish(4), text('{"n": 1', "5}") + finish(4))
    assert "11 is not a multiple" in rig.run(schema=FIVES, pieces=['{"n":', " 1"]).message
    assert rig.run(schema=FIVES, pieces=['{"n":', " 1"]).texts == ["5}", ""]


def test_an_output_that_is_cut_is_no_mismatch_but_a_whole_one_before_a_stop_string_is(rig_for):
    rig = rig_for()
    rig.upstream.play(text('{"n": 7') + finish(2, "length"), text('{"n": 7}\n'), text('{"n": 7}\n'))
    assert rig.run(schema=FIVES).finish_reason == "length"
    assert rig.run(schema=FIVES, stop=["7"]).finish_reason == "stop"
    assert "not a multiple" in rig.run(schema=FIVES, stop=["\n"]).message


def test_each_call_is_checked_before_it_is_released(rig_for):
    rig = rig_for()
    rig.upstream.play(text("[", call(5), ", ", call(7), ", {") + finish(10, "length"))
    assert "at /0/arguments/n, 7 is not a multiple of 5" in rig.run(**must_call()).message
    [output] = rig.outputs.values()
    assert [made["arguments"] for marks in output.marks if marks for made in marks.get("calls", ())] == ['{"n": 5}']


@pytest.mark.parametrize(
    ("answer", "most", "is_right"),
    [
        (f"[{call(5)}, {call(10, 'add')}]", None, True),
        (f"[{call(5)}", 1, True),
        (f"[{call(7)}]", 1, False),
        (f"[{call(5, 'other')}]", None, False),
        (f"[{call(5)}] Done.", None, False),
        ('[{"arguments": {"n": 5}, "name": "add"}]', None, False),
        ("I would rather not.", None, False),
    ],
)
def test_a_required_call_is_right_or_the_request_fails(rig_for, answer, most, is_right):
    rig = rig_for()
    rig.upstream.play(text(answer) + finish(2))
    ending = rig.run(**must_call(most))
    assert ending.finish_reason == "tool_calls" if is_right else ending.code == "upstream_error"


def test_a_check_that_would_never_end_fails_alone_while_another_stream_goes_on(rig_for, monkeypatch):
    monkeypatch.setattr(checks, "CHECK_SECONDS", 0.5)
    levels = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}, {"$ref": f"#/$defs/d{n + 1}"}]} for n in range(60)}
    rig = rig_for()
    rig.upstream.answer(lambda body: text("1") + finish(2))
    rig.add("slow", schema={"$ref": "#/$defs/d0", "$defs": levels | {"d60": {"type": "string"}}})
    rig.until(lambda: rig.outputs)
    assert rig.run().finish_reason == "stop" and not rig.failures
    assert "cannot be checked against its schema: that takes more than" in rig.ending("slow").message


def test_a_call_that_no_upstream_can_hold_is_checked_against_its_strict_tool(rig_for):
    rig = rig_for()
    asked = {"tools": TOOLS, "is_reply": True, "call_schemas": {"count": FIVES}, "checked_schemas": {"count": FIVES}}
    rig.upstream.play(*(text(f"<tool_call>{c}</tool_call>") + finish(2) for c in (call(5), call(6), call(5, "add"))))
    assert rig.run(**asked).finish_reason == "tool_calls"
    assert [rig.run(**asked).code for _ in range(2)] == ["schema_mismatch"] * 2
