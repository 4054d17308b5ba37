"""Reads the text between a tool call's markers, in each family's syntax.

A reader returns each call's name and its arguments as JSON. It returns no calls unless it can read all of the text.
"""

import json
import re
from collections.abc import Callable

from inference.text.arguments import DECODER

Call = tuple[str, str]
AsJson = Callable[[str, str, str], str]  # from a tool's name, an argument's name and its bare text, to its JSON
Reader = Callable[[str, AsJson], list[Call]]

_NAME = r"(?P<name>[\w.:/-]++)"
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*')
_QWEN_VALUE = r"\s*+<parameter=(?P<key>[^>\n]++)>\n?+(?P<value>.*?)\n?"
_QWEN_END = r"</parameter>\s*+(?=<parameter=|\Z)"
GEMMA_QUOTE = '<|"|>'
_GEMMA_PART = re.compile(
    r'<\|"\|>(?P<text>.*?)<\|"\|>|"(?:[^"\\]|\\.)*+"|'
    r'(?P<word>[^\s{}\[\],:"<][^{}\[\],:"<]*+)(?P<colon>:?)|(?P<stray>["<].*)',
    re.DOTALL,
)


def read_json(text: str, as_json: AsJson) -> list[Call]:
    """Reads `{"name": …, "arguments": …}`, or a list of them."""
    text = text.strip()
    try:
        texts = [json.dumps(each, ensure_ascii=False) for each in json.loads(text)] if text.startswith("[") else [text]
    except (ValueError, RecursionError):
        return []
    calls = [call for each in texts if (call := read_object(each))]
    return calls if len(calls) == len(texts) else []


def read_object(text: str) -> Call | None:
    """Returns the name, and the arguments as the model wrote them, so that no number loses a digit."""
    try:
        call = DECODER.decode(text)
        name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):  # some models write them as a JSON string
            text, arguments = f'"arguments": {arguments}', DECODER.decode(arguments)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            return None
        for key in _ARGUMENTS.finditer(text):
            value, end = DECODER.raw_decode(text, key.end())
            if value == arguments:
                return name, text[key.end() : end]
        return name, json.dumps(arguments, ensure_ascii=False)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def _name_then_json(pattern: str) -> Reader:
    """The pattern matches a whole call, and has the groups `name` and `arguments`."""
    compiled = re.compile(pattern, re.DOTALL)

    def read(text: str, as_json: AsJson) -> list[Call]:
        if not (found := compiled.fullmatch(text.strip())):
            return []
        arguments = found["arguments"].strip() or "{}"
        try:
            return [(found["name"], arguments)] if isinstance(DECODER.decode(arguments), dict) else []
        except (ValueError, RecursionError):
            return []

    return read


def _name_then_tags(call_pattern: str, argument_pattern: str) -> Reader:
    """The first pattern has the groups `name` and `arguments`. The second has `key`, `value` and perhaps `is_text`."""
    call, argument = re.compile(call_pattern, re.DOTALL), re.compile(argument_pattern, re.DOTALL)

    def read(text: str, as_json: AsJson) -> list[Call]:
        if not (found := call.fullmatch(text.strip())):
            return []
        name, rest, at, members = found["name"], found["arguments"].rstrip(), 0, {}
        while at < len(rest):
            if not (tag := argument.match(rest, at)):
                return []
            key, value, at = tag["key"].strip(), tag["value"], tag.end()
            match tag.groupdict().get("is_text"):
                case "true":
                    members[key] = json.dumps(value, ensure_ascii=False)
                case "false":
                    members[key] = as_json("", key, value)  # No tool has this name, so any JSON is taken as such.
                case _:
                    members[key] = as_json(name, key, value)
        pairs = (f"{json.dumps(key, ensure_ascii=False)}: {value}" for key, value in members.items())
        return [(name, f"{{{', '.join(pairs)}}}")]

    return read


def read_gemma(text: str, as_json: AsJson) -> list[Call]:
    """Gemma 4 writes JSON with bare keys, and with strings that stand between special tokens and have no escapes."""

    def to_json(part: re.Match[str]) -> str:
        if part["text"] is not None:
            return json.dumps(part["text"], ensure_ascii=False)
        if part["colon"]:
            return f"{json.dumps(part['word'].rstrip(), ensure_ascii=False)}:"
        return "null" if part[0] == "None" else part[0]

    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    return _read_name_and_object(name + _GEMMA_PART.sub(to_json, brace + rest), as_json)


def _first_of(*readers: Reader) -> Reader:
    return lambda text, as_json: next((calls for read in readers if (calls := read(text, as_json))), [])


# Qwen3-Coder sometimes leaves out `</parameter>`, or the `<tool_call>` around its `<function=…>`.
read_qwen = _first_of(
    _name_then_tags(
        rf"<function={_NAME}>(?P<arguments>.*)</function>", rf"{_QWEN_VALUE}(?:{_QWEN_END}|(?<=\n)(?=<parameter=)|\Z)"
    ),
    read_json,
)
read_qwen_function = _name_then_tags(rf"{_NAME}>(?P<arguments>.*)", _QWEN_VALUE + _QWEN_END)
read_glm = _first_of(
    _name_then_tags(
        rf"{_NAME}(?P<arguments>.*)",
        r"\s*+<arg_key>(?P<key>[^<]*+)</arg_key>\s*+<arg_value>(?P<value>.*?)</arg_value>\s*+(?=<arg_key>|\Z)",
    ),
    read_json,
)
read_mistral = _first_of(_name_then_json(rf"{_NAME}(?:\[CALL_ID\]\w++)?(?:\[ARGS\])?(?P<arguments>.+)"), read_json)
read_deepseek = _first_of(
    _name_then_json(rf"function<｜tool▁sep｜>{_NAME}\s*+```(?:json)?(?P<arguments>.*)```"),
    _name_then_json(rf"{_NAME}<｜tool▁sep｜>(?P<arguments>.*)"),
)
read_dsml = _name_then_tags(
    rf'name="{_NAME}">(?P<arguments>.*)',
    r'\s*+<｜DSML｜ ?parameter name="(?P<key>[^"]*+)" string="(?P<is_text>true|false)">(?P<value>.*?)'
    r"</｜DSML｜ ?parameter>\s*+(?=<｜DSML｜|\Z)",
)
_read_name_and_object = _name_then_json(rf"{_NAME}(?P<arguments>\{{.*)")
read_harmony = _name_then_json(rf"{_NAME}[^{{]{{0,100}}<\|message\|>(?P<arguments>.*)")
