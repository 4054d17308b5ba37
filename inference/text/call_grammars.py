"""Writes grammars in llguidance's Lark syntax: for a JSON schema, and for a tool call in a model's own syntax."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from llguidance import LLTokenizer

from inference.text import arguments
from inference.text.arguments import Schema

# A JSON schema, or a list of two: the name of a call syntax, and each tool's schema. A tool with none takes any.
Source = Schema | list[Any]

# White space is fixed, because a model that may write any amount of it can do so until it runs out of tokens.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAY_BE_SPECIAL = re.compile(r"(｜DSML｜|<(?!/?｜DSML)[^<>\s]+>|\[[A-Z_]+\])")
_LINE = '"\\n"?'


def rules_for(source: Source, tokenizer: LLTokenizer) -> str:
    """A call's grammar starts after its opener."""
    if isinstance(source, dict):
        return f"start: {_json(source)}"
    writer, (syntax, tools) = _Writer(tokenizer), source
    calls = [writer.rule(_CALLS[syntax](writer, name, schema)) for name, schema in tools.items()]
    return "\n".join([f"start: {' | '.join(calls)}", *writer.rules])


def _json(schema: Schema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _STYLE})}"


class _Writer:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._names: dict[tuple[str, str], str] = {}

    @property
    def rules(self) -> list[str]:
        return [f"{name}{options}: {body}" for (body, options), name in self._names.items()]

    def rule(self, body: str, options: str = "") -> str:
        """Returns the rule's name."""
        return self._names.setdefault((body, options), f"rule{len(self._names)}")

    def json(self, schema: Schema | None) -> str:
        return self.rule(_json(schema or {"type": "object"}))

    def text(self, text: str) -> str:
        """A special token never matches text in a grammar, so a marker that is one is given by its id."""
        parts, plain = [], ""
        for index, part in enumerate(_MAY_BE_SPECIAL.split(text)):
            tokens = self._tokenizer.tokenize_str(part, parse_special=True) if index % 2 else []
            if len(tokens) == 1 and self._tokenizer.is_special_token(tokens[0]):
                parts += [plain and json.dumps(plain, ensure_ascii=False), f"<[{tokens[0]}]>"]
                plain = ""
            else:
                plain += part
        return " ".join(filter(None, [*parts, plain and json.dumps(plain, ensure_ascii=False)]))

    def any_text(self, closer: str, schema: Schema) -> str:
        """Text of a length that the schema allows, and then the closer."""
        pattern = f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/"
        closing = self.text(closer)
        if "<[" in closing:
            return f"{pattern} {closing[closing.index('<[') :]}"
        return self.rule(f"{pattern} {closing}", "[lazy]")


class _Tags(NamedTuple):
    """How a syntax writes one argument. The first three are Lark."""

    before_name: str
    before_text: str
    before_json: str
    closer: str


def _tagged(writer: _Writer, tags: _Tags, schema: Schema | None) -> str:
    holders = arguments.branches(schema, schema)
    properties = holders[0].get("properties")
    if len(holders) > 1 or not isinstance(properties, dict) or holders[0].get("additionalProperties"):
        value = writer.any_text(tags.closer, {})
        return f'({tags.before_name} /[^<>"\\n]+/ ({tags.before_text} | {tags.before_json}) {value} {_LINE})*'
    members = []
    for name, own in properties.items():
        optional = "" if name in holders[0].get("required", ()) else "?"
        start = f"{tags.before_name} {json.dumps(name, ensure_ascii=False)}"
        members.append(writer.rule(f"{start} ({_value(writer, tags, own, schema or {})}) {_LINE}") + optional)
    return " ".join(members)


def _value(writer: _Writer, tags: _Tags, schema: Any, root: Schema) -> str:
    alternatives, closer = arguments.branches(schema, root), writer.text(tags.closer)
    if not arguments.is_text(alternatives) or arguments.has_syntax(alternatives):
        own = schema if isinstance(schema, dict) else {"allOf": [schema]}
        whole = own | {"$defs": root["$defs"]} if '"$ref"' in json.dumps(own) else own
        return f"{tags.before_json} {writer.rule(_json(whole))} {closer}"
    choices = [f'{tags.before_json} "null" {closer}'] if "null" in (arguments.types_of(alternatives) or ()) else []
    for each in alternatives:
        if values := [each["const"]] if "const" in each else each.get("enum"):
            choices += [f"{tags.before_text} {writer.text(v + tags.closer)}" for v in values if isinstance(v, str)]
        elif each.get("type") != "null":
            choices.append(f"{tags.before_text} {writer.any_text(tags.closer, each)}")
    return " | ".join(choices)


def _object(writer: _Writer, name: str, schema: Schema | None) -> str:
    start = writer.text(f'{{"name": "{name}", "arguments": ')
    return f'{start} {writer.json(schema)} "}}"'


def _hermes(writer: _Writer, name: str, schema: Schema | None) -> str:
    return f"{_LINE} {_object(writer, name, schema)} {_LINE} {writer.text('</tool_call>')}"


def _bare(writer: _Writer, name: str, schema: Schema | None) -> str:
    """It starts inside the quotes of the name."""
    return f'{writer.text(name)} /", ?"(arguments|parameters)": / {writer.json(schema)} "}}"'


def _qwen_function(writer: _Writer, name: str, schema: Schema | None) -> str:
    tags = _Tags('"<parameter="', '">\\n"', '">\\n"', "\n</parameter>")
    return f'{writer.text(name)} ">\\n" {_tagged(writer, tags, schema)} {writer.text("</function>")}'


def _qwen(writer: _Writer, name: str, schema: Schema | None) -> str:
    return f'{_LINE} "<function=" {_qwen_function(writer, name, schema)} {_LINE} {writer.text("</tool_call>")}'


def _glm(writer: _Writer, name: str, schema: Schema | None) -> str:
    between = f"{writer.text('</arg_key>')} {_LINE} {writer.text('<arg_value>')}"
    tags = _Tags(writer.text("<arg_key>"), between, between, "</arg_value>")
    return f"{writer.text(name)} {_LINE} {_tagged(writer, tags, schema)} {writer.text('</tool_call>')}"


def _mistral(writer: _Writer, name: str, schema: Schema | None) -> str:
    """Older models write a list of objects."""
    call_id = f"({writer.text('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
    newer = f"{writer.text(name)} {call_id} {writer.text('[ARGS]')} {writer.json(schema)}"
    return f'{newer} | " "? "[" {_object(writer, name, schema)} "]"'


def _deepseek(writer: _Writer, name: str, schema: Schema | None) -> str:
    """V3 and R1 write the first form, and V3.1 the second."""
    given, between = writer.json(schema), writer.text("<｜tool▁sep｜>")
    fenced = f'"function" {between} {writer.text(name)} "\\n```json\\n" {given} "\\n```"'
    return f"({fenced} | {writer.text(name)} {between} {given}) {writer.text('<｜tool▁call▁end｜>')}"


def _dsml(space: str, writer: _Writer, name: str, schema: Schema | None) -> str:
    tags = _Tags(
        writer.text(f'<｜DSML｜{space}parameter name="'),
        writer.text('" string="true">'),
        writer.text('" string="false">'),
        f"</｜DSML｜{space}parameter>",
    )
    start = writer.text(f' name="{name}">\n')
    return f"{start} {_tagged(writer, tags, schema)} {writer.text(f'</｜DSML｜{space}invoke>')}"


def _harmony(writer: _Writer, name: str, schema: Schema | None) -> str:
    header = f'({writer.text("<|channel|>")} "commentary")? " "? ({writer.text("<|constrain|>")})? "json"?'
    return f"{writer.text(name)} {header} {writer.text('<|message|>')} {writer.json(schema)}"


_CALLS: dict[str, Callable[[_Writer, str, Schema | None], str]] = {
    "hermes": _hermes,
    "bare": _bare,
    "qwen": _qwen,
    "qwen_function": _qwen_function,
    "glm": _glm,
    "mistral": _mistral,
    "deepseek": _deepseek,
    "dsml": partial(_dsml, ""),
    "dsml_spaced": partial(_dsml, " "),
    "harmony": _harmony,
}
