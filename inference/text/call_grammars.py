"""Writes grammars in llguidance's Lark syntax: for a JSON schema, and for a tool call in a model's own syntax."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from llguidance import LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from inference.text import arguments
from inference.text.arguments import Schema
from inference.text.call_readers import GEMMA_QUOTE

# A JSON schema, or a list of two: the name of a call syntax, and each tool's schema. A tool with none takes any.
# In place of that list, it may be a `SamplingParams.constraint`.
Source = Schema | list[Any] | tuple[str, Any]

CONSTRAINTS: dict[str, Callable[[Any], str]] = {
    "regex": lambda pattern: f"start: /{regex_to_lark(pattern, '')}/",
    "choice": lambda texts: f"start: TEXT\nTEXT: {' | '.join(json.dumps(text, ensure_ascii=False) for text in texts)}",
    "grammar": lambda rules: any_to_lark(rules).removeprefix("%llguidance {}"),  # which a converted GBNF starts with
}

# White space is fixed, because a model that may write any amount of it can do so until it runs out of tokens.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAY_BE_SPECIAL = re.compile(r"(｜DSML｜|<(?!/?｜DSML)[^<>\s]+>|\[[A-Z_]+\])")
_LINE = '"\\n"?'
_DEEPEST = 6  # a schema may refer to itself, so Gemma's values are JSON below this depth
_OBJECT_RULES = {"properties", "required", "additionalProperties"}
_BARE_KEY = re.compile(r"[\w.$@-]+")


def rules_for(source: Source, tokenizer: LLTokenizer) -> str:
    """The Lark rules for a schema or a constraint, or for a tool call from just after its opener."""
    if isinstance(source, dict):
        return f"start: {_json(source)}"
    if source[0] in CONSTRAINTS:
        return CONSTRAINTS[source[0]](source[1])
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
        return f"{tags.before_json} {writer.rule(_json(_with_definitions(own, root)))} {closer}"
    choices = [f'{tags.before_json} "null" {closer}'] if "null" in (arguments.types_of(alternatives) or ()) else []
    return " | ".join(
        choices + [text for each in alternatives for text in _texts(writer, tags.before_text, tags.closer, each)]
    )


def _texts(writer: _Writer, before: str, closer: str, schema: Schema) -> list[str]:
    """The choices for a string that is written bare. `before` is Lark."""
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return [f"{before} {writer.text(value + closer)}" for value in values if isinstance(value, str)]
    return [] if schema.get("type") == "null" else [f"{before} {writer.any_text(closer, schema)}"]


def _with_definitions(schema: Schema, root: Schema) -> Schema:
    return schema | {"$defs": root["$defs"]} if '"$ref"' in json.dumps(schema) else schema


def _object(writer: _Writer, name: str, schema: Schema | None) -> str:
    start = writer.text(f'{{"name": "{name}", "arguments": ')
    return f'{start} {writer.json(schema)} "}}"'


def _hermes(writer: _Writer, name: str, schema: Schema | None) -> str:
    return f"{_LINE} {_object(writer, name, schema)} {_LINE} {writer.text('</tool_call>')}"


def _bare(writer: _Writer, name: str, schema: Schema | None) -> str:
    """The rule for a call in bare JSON. It starts inside the quotes of the tool's name."""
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
    """The rule for a call in Mistral's formats. Older models write a list of objects."""
    call_id = f"({writer.text('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
    newer = f"{writer.text(name)} {call_id} {writer.text('[ARGS]')} {writer.json(schema)}"
    return f'{newer} | " "? "[" {_object(writer, name, schema)} "]"'


def _deepseek(writer: _Writer, name: str, schema: Schema | None) -> str:
    """The rule for a call in DeepSeek's formats. V3 and R1 write the first form, and V3.1 the second."""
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


class _GemmaValues:
    """Writes a schema's values as Gemma 4 does. One with rules that only JSON can be held to is written as JSON."""

    _PLAIN = frozenset({"type", "title", "description", "default", "$defs", "$schema"})

    def __init__(self, writer: _Writer, root: Schema) -> None:
        self._writer, self._root, self._quote = writer, root, writer.text(GEMMA_QUOTE)
        self._rules: dict[int, str] = {}  # by the identity of a schema, since many references may lead to one

    def rule(self, schema: Any, depth: int = 0) -> str:
        alternatives = arguments.branches(schema, self._root)
        for each in alternatives:
            if not each or id(each) not in self._rules:
                self._rules[id(each)] = self._writer.rule(self._body(each, depth))
        return f"({' | '.join(self._rules[id(each)] for each in alternatives)})"

    def _body(self, schema: Schema, depth: int) -> str:
        kind, rules = schema.get("type"), schema.keys() - self._PLAIN
        if arguments.is_text([schema]) and not arguments.has_syntax([schema]):
            null = ['"null"'] if "null" in (arguments.types_of([schema]) or ()) else []
            return " | ".join(null + _texts(self._writer, self._quote, GEMMA_QUOTE, schema))
        if depth < _DEEPEST and kind == "array" and rules == {"items"}:
            item = self.rule(schema["items"], depth + 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        is_closed = schema.get("properties") and not schema.get("additionalProperties")
        is_plain = is_closed and rules <= _OBJECT_RULES and all(map(_BARE_KEY.fullmatch, schema["properties"]))
        if depth < _DEEPEST and kind == "object" and is_plain:
            return self._object(schema, depth)
        return _json(_with_definitions(schema, self._root))

    def _object(self, schema: Schema, depth: int) -> str:
        """The rule for an object, with its keys sorted as the template sorts them.

        `start` and `rest` are the rules for its members from a given one on.
        """
        start = rest = ""
        for name in sorted(schema["properties"], key=str.lower, reverse=True):
            member = f"{json.dumps(name + ':', ensure_ascii=False)} {self.rule(schema['properties'][name], depth + 1)}"
            is_required = name in schema.get("required", ())
            start = self._writer.rule(f"{member} {rest}" + ("" if is_required or not start else f" | {start}"))
            rest = self._writer.rule(f'("," {member}){"" if is_required else "?"} {rest}')
        return f'"{{" {start}{"" if schema.get("required") else "?"} "}}"'


def _gemma(writer: _Writer, name: str, schema: Schema | None) -> str:
    anything = f'"{{" (/[^<]+/ | {writer.text(GEMMA_QUOTE)} {writer.any_text(GEMMA_QUOTE, {})})*'
    given = _GemmaValues(writer, schema).rule(schema) if schema else anything
    return f"{writer.text(f'call:{name}')} {given} {writer.text('<tool_call|>')}"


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
    "gemma": _gemma,
}
