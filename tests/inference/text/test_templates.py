"""Every template in trl, against every shape of conversation that clients send."""

import re
from functools import cache

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from inference.interface.errors import PromptError
from inference.text.conversations import adapt
from inference.text.prompts import render_whole
from inference.text.templates import ChatTemplate
from tests.harness import templates
from tests.harness.schemas import strict, tool

# One of each kind runs on every change.
QUICK = [
    *("qwen3_6", "qwen3_coder", "qwen2_5", "gemma3", "gemma4", "glm4moe", "gptoss", "llama3_1", "mistral"),
    *("mistral_medium_3_5", "phi4_mini", "deepseek_r1_distill", "deepseekv3", "idefics3", "smollm2"),
]
EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in templates.NAMES]

ODD_SCHEMA = {
    "type": "object",
    "properties": {"kept91": {"anyOf": [{"$ref": "#/$defs/A"}, {"type": ["string", "null"]}]}, "kept92": True},
    "$defs": {"A": {"type": "array"}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Kept93.", "parameters": parameters}}
    for name, parameters in [("kept94", strict(kept95={"type": "string"})), ("kept96", {"type": "object"})]
]


def conversation(shape):
    """Each text has a word of its own. `c` is a call, `C` one with a text, `x` one that was cut, and `p` three."""
    roles = {role[0]: role for role in ("system", "developer", "user", "assistant", "tool")}
    words, messages, waiting = (f"kept{n}" for n in range(10, 90)), [], []
    for letter in shape:
        message = {"role": roles.get(letter, "assistant"), "content": "" if letter in "cpxe" else f"Say {next(words)}."}
        if letter in "cCpxR":
            waiting = [f"toolu_{len(messages)}_of_a_client_{n}" for n in range(3 if letter == "p" else 1)]
            given = (f'{{"text": "{next(words)}' if letter == "x" else {"text": next(words)} for _ in waiting)
            functions = [{"name": "kept94", "arguments": arguments} for arguments in given]
            message["tool_calls"] = [{"id": i, "function": f} for i, f in zip(waiting, functions, strict=True)]
        if letter in "rR":
            message["reasoning_content"] = "A thought."
        if letter == "t":
            message["tool_call_id"] = waiting.pop() if waiting else "lost"
        messages.append(message)
    return messages


SHAPES = {
    "a plain chat": "suau",
    "two instructions": "sdu",
    "a late instruction": "suadusas",
    "only an instruction": "s",
    "two user turns": "uu",
    "two assistant turns": "uaau",
    "the assistant starts": "sau",
    "an empty assistant turn": "ueu",
    "an assistant turn last": "ua",
    "thinking": "uru",
    "a tool loop": "suctctauct",
    "text beside calls": "uCtCtau",
    "thinking and text beside a call": "uRt",
    "parallel calls, answered backwards": "uptttau",
    "cut arguments": "uxt",
    "a user turn after a result": "uctu",
    "an instruction after a result": "susctscts",
    "a result with no call": "utau",
    "a call with no result": "ucuct",
    "a call that starts the chat": "ctu",
}


@cache
def template(name):
    return ChatTemplate(templates.path_of(name).read_text(), templates.SPECIAL_TOKENS)


def words(value):
    return set(re.findall(r"kept\d\d", str(value).lower()))


@pytest.mark.parametrize("name", EVERY)
def test_nothing_that_a_caller_sent_vanishes(name):
    for about, shape in SHAPES.items():
        for tools in [], TOOLS:
            messages = conversation(shape)
            prompt = render_whole(template(name), messages, {}, tools, "reply")
            assert words([messages, tools]) <= words(prompt), about
            assert messages == conversation(shape)
    prompt = render_whole(template(name), conversation("u"), {}, [tool("kept94", ODD_SCHEMA)], "reply")
    assert words(ODD_SCHEMA) <= words(prompt)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("ending", ["reply", "continue", "closed"])
def test_a_template_renders_as_it_does_in_transformers(name, ending):
    for shape, given in [("sura", []), ("suRtua", TOOLS)]:
        sent = conversation(shape)
        sent[-1]["content"] += " "
        messages, tools = adapt(sent, given, template(name).abilities)
        [expected], _ = render_jinja_template(
            [messages],
            tools or None,
            chat_template=template(name).source,
            add_generation_prompt=ending == "reply",
            continue_final_message=ending == "continue",
            **templates.SPECIAL_TOKENS,
        )
        assert template(name).render(messages, tools, {}, ending) == expected


@pytest.mark.parametrize("name", EVERY)
def test_a_last_turn_is_continued_and_any_effort_is_taken(name):
    for shape in "sua", "uctaua":
        messages = conversation(shape)
        assert render_whole(template(name), messages, {}, TOOLS, "continue").endswith(messages[-1]["content"])
    for effort in "none", "minimal", "medium", "max":
        assert "kept10" in render_whole(template(name), conversation("u"), {"reasoning_effort": effort}, [], "reply")


@pytest.mark.parametrize("name", EVERY)
def test_a_late_instruction_stays_where_it_is_so_the_prefix_is_kept(name):
    first, second = (render_whole(template(name), conversation(s), {}, TOOLS, "reply") for s in ("sus", "suscts"))
    assert second.startswith(first[: first.index("kept12")])


@pytest.mark.parametrize(
    ("name", "marker"),
    [
        ("qwen3_6", "<function=kept94>"),
        ("glm4moe", "<tool_call>kept94\n<arg_key>"),
        ("gptoss", "to=functions.kept94"),
        ("llama3_1", '{"name": "kept94", "parameters"'),
        ("mistral_medium_3_5", "kept94[ARGS]"),
        ("deepseek_r1_distill", "<｜tool▁sep｜>kept94"),
        ("deepseekv3", "<｜tool▁sep｜>kept94"),
        ("mistral", '<tool_call>\n{"name": "kept94"'),
    ],
)
def test_calls_are_written_as_the_model_knows_them(name, marker):
    for shape in "suctctauct", "uCtCtau", "uRt", "uptttau", "uxt", "uctu", "susctscts":
        messages = conversation(shape)
        prompt = render_whole(template(name), messages, {}, TOOLS, "reply")
        assert prompt.count(marker) == sum(len(each.get("tool_calls", ())) for each in messages), shape


def test_results_are_put_in_the_order_of_their_calls():
    prompt = render_whole(template("qwen3_6"), conversation("upttt"), {}, [], "reply")
    assert re.findall(r"kept1[1-6]", prompt) == [f"kept1{n}" for n in (1, 2, 3, 6, 5, 4)]


def test_a_template_that_reads_tools_from_the_system_message_gets_them_there():
    assert '<|tool|>[{"name": "kept94"' in render_whole(template("phi4_mini"), conversation("u"), {}, TOOLS, "reply")


def test_what_a_template_can_render_is_not_rewritten():
    messages = conversation("ssuuaasu")
    assert adapt(messages, TOOLS, template("qwen2_5").abilities) == (messages, TOOLS)


def test_a_template_that_drops_turns_is_an_error():
    forgetful = ChatTemplate("{{ messages[-1].content }}", {})
    assert render_whole(forgetful, conversation("su"), {}, [], "reply") == "Say kept10.\n\nSay kept11."
    with pytest.raises(PromptError, match="leave some of these messages out"):
        render_whole(forgetful, conversation("uau"), {}, [], "reply")
