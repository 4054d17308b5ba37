"""Renders a chat template, and finds out what a template can do by rendering probes.

A probe is a short conversation whose texts are markers. The template can do what the probe tries if it raises no
error, and every marker is in what it writes.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import product
from typing import Any, Literal

from jinja2 import Template
from jinja2.runtime import LoopContext

from inference.text.conversations import Abilities, adapt
from inference.text.formats import BARE, FORMATS
from inference.text.template_limits import compile_limited, render_limited
from inference.text.tool_prompts import Message, Tool

Ending = Literal["reply", "continue", "closed"]  # a new turn is opened, the last one goes on, or nothing is added

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_END = "CONTINUE_FINAL_MESSAGE_TAG "  # It follows a text to continue, and the rendering is cut where it stands.
_ROLES = {role[0]: role for role in ("system", "developer", "user", "assistant", "tool")}
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(["first", "last", "index", "index0"])
_REMEMBERED_TURNS = 1000
_MARKER = re.compile(r"probe[0-9]+x")
_STRING = {"type": "string", "description": "A text."}
_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "probe0x",
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {"text": _STRING}, "required": ["text"]},
    },
}


@lru_cache
def compiled(source: str) -> Template:
    """Templates are written for transformers' sandbox and its filters. Importing that takes about a second."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template(source).environment
    environment.getattr = partial(_get_attribute, environment.getattr)
    return compile_limited(environment, source)


def _get_attribute(in_sandbox: Callable[[Any, str], Any], value: Any, name: str) -> Any:
    """The sandbox's checks take most of a template's time, and are sure to allow `message.role` and `loop.first`."""
    if type(value) is dict and name in value and name not in _DICT_ATTRIBUTES:
        return value[name]
    if type(value) is LoopContext and name in _LOOP_ATTRIBUTES:
        return getattr(value, name)
    return in_sandbox(value, name)


@dataclass(frozen=True, eq=False)
class ChatTemplate:
    source: str
    special_tokens: dict[str, str]

    def render(
        self, messages: list[Message], tools: list[Tool], variables: dict[str, Any], ending: Ending = "reply"
    ) -> str:
        """Gives what transformers' `apply_chat_template` gives. Raises whatever the template does."""
        # Some templates read an earlier turn's thinking under another name.
        messages = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
        given: dict[str, Any] = {"tools": tools or None, "documents": None, "add_generation_prompt": ending == "reply"}
        given |= self.special_tokens | variables
        if ending != "continue":
            return render_limited(compiled(self.source), given | {"messages": messages})
        content = messages[-1]["content"]
        text = content if isinstance(content, str) else content[-1]["text"]
        marked = text + _END if isinstance(content, str) else [*content[:-1], content[-1] | {"text": text + _END}]
        given["messages"] = [*messages[:-1], messages[-1] | {"content": marked}]
        before, end, after = render_limited(compiled(self.source), given).rpartition(_END.strip())
        if not end or text.strip() not in before:
            raise ValueError("it leaves out the last message, which is to be continued")
        return before if after.startswith(" ") else before.rstrip()  # A template that trims the text trims `_END` too.

    def keeps(self, messages: list[Message], has_tools: bool, abilities: Abilities, ending: Ending = "reply") -> bool:
        """Whether a conversation of this shape keeps all of its texts. It is rendered with markers in their place."""
        if len(messages) <= _REMEMBERED_TURNS and all(len(m) == 2 and m["content"].strip() for m in messages):
            return _keeps_turns(self, "".join([each["role"][0] for each in messages]), has_tools, abilities, ending)
        return self._keeps(messages, has_tools, abilities, ending)

    def _keeps(self, messages: list[Message], has_tools: bool, abilities: Abilities, ending: Ending) -> bool:
        markers, rendered = self._probe(messages, has_tools, abilities, ending)
        return rendered is not None and set(markers) <= set(_MARKER.findall(rendered))

    def nearest_effort(self, effort: Any) -> Any:
        """Some templates refuse an effort that their model lacks, and an agent sends the same one to any model."""
        if effort not in EFFORTS or not (known := self._efforts):
            return effort
        wanted = EFFORTS.index(effort)
        return min(known, key=lambda each: (each == "none" != effort, abs(EFFORTS.index(each) - wanted)))

    @cached_property
    def abilities(self) -> Abilities:
        """Each probe is adapted by what is known so far, and tries one thing more."""
        found = Abilities()

        def learn(shape: str, has_tools: bool = False, **more: Any) -> bool:
            nonlocal found
            markers, rendered = self._probe(_conversation(shape), has_tools, tried := replace(found, **more))
            written = _MARKER.findall(rendered or "")
            is_in_order = "late_system" not in more or list(dict.fromkeys(written)) == markers
            found = tried if (works := set(markers) <= set(written) and is_in_order) else found
            return works

        _ = learn("uau") or learn("uau", needs_parts=True)
        learn("suau", system=True)
        learn("auuaau", any_order=True)
        learn("ueu", empty_turns=True)
        if found.system:
            learn("ssuasuausaus", late_system=True)
            if self._knows_developer(found):
                learn("dduaduaud", developer=True)
        _ = learn("u", True, tools="variable") or learn("u", True, tools="system_field")
        for text_arguments, null_content, short_ids in product((False, True), repeat=3):
            style = {"text_arguments": text_arguments, "null_content": null_content, "short_ids": short_ids}
            if learn("uctctau", True, calls=True, **style):
                learn("uCtCtau", True, text_beside_calls=True)
                learn("upttau", True, parallel_calls=True)
                learn("uctu", True, user_after_result=True)
                break
        return found

    @cached_property
    def abilities_to_try(self) -> list[Abilities]:
        return self.abilities.and_plainer()

    @cached_property
    def response_format(self) -> str | None:
        """The name of the format in which the template writes a call, if Reins can read that."""
        _, rendered = self._probe(_conversation("uct"), True, self.abilities)
        call = (rendered or "").partition("probe1x")[2] if self.abilities.calls else ""
        for name, known in FORMATS.items():
            for syntax in (BARE,) if name == "llama" else known.syntaxes:
                text = call[call.find(syntax.opener or "{") + len(syntax.opener) :] if syntax.opener in call else ""
                starts_turn = syntax is not BARE or "<|eot" in call
                ends = [found.start() if syntax.closer else found.end() for found in _ends(text, syntax.closer)]
                if starts_turn and any(syntax.read(text[:end], lambda *_: '""') for end in ends):
                    return name
        return "mistral" if "[THINK]" in self.source else None

    @cached_property
    def _efforts(self) -> list[str]:
        messages = adapt(_conversation("u"), [], self.abilities)[0]
        return [each for each in EFFORTS if self._try(messages, [], {"reasoning_effort": each}, "reply")]

    def _knows_developer(self, found: Abilities) -> bool:
        """Many templates write whatever role they are given, although their models have never seen it."""
        messages, tools = adapt(_conversation("du"), [], replace(found, developer=True))
        unknown = self._try([messages[0] | {"role": "probe_role"}, *messages[1:]], tools, {}, "reply")
        return self._try(messages, tools, {}, "reply") != (unknown or "").replace("probe_role", "developer")

    def _probe(
        self, messages: list[Message], has_tools: bool, abilities: Abilities, ending: Ending = "reply"
    ) -> tuple[list[str], str | None]:
        """Returns the markers, and what the template makes of them."""
        markers = ["probe0x"] * has_tools

        def marker() -> str:
            markers.append(f"probe{len(markers) + (not has_tools)}x")
            return markers[-1]

        marked = []
        for message in messages:
            marked.append(new := message | {"content": message["content"].strip() and marker()})
            if "reasoning_content" in message:  # Templates drop earlier thinking by design.
                new["reasoning_content"] = message["reasoning_content"] and "Thinking."
            if "tool_calls" in message:
                functions = ({"name": marker(), "arguments": {"text": marker()}} for _ in message["tool_calls"])
                calls = zip(message["tool_calls"], functions, strict=True)
                new["tool_calls"] = [{"id": call.get("id"), "function": function} for call, function in calls]
        return markers, self._try(*adapt(marked, [_TOOL] * has_tools, abilities), {}, ending)

    def _try(self, messages: list[Message], tools: list[Tool], variables: dict[str, Any], ending: Ending) -> str | None:
        try:
            return self.render(messages, tools, variables, ending)
        except Exception:  # a template is the model's own program, and can fail in any way
            return None


@lru_cache(maxsize=4096)
def _keeps_turns(template: ChatTemplate, roles: str, has_tools: bool, abilities: Abilities, ending: Ending) -> bool:
    """Most conversations have only roles and texts, so the first letters of the roles are their whole shape."""
    return template._keeps(
        [{"role": _ROLES[each], "content": "A text."} for each in roles], has_tools, abilities, ending
    )


def _ends(text: str, closer: str | None) -> list[re.Match[str]]:
    return list(re.finditer(re.escape(closer) if closer else r"[}\]]", text))


def _conversation(shape: str) -> list[Message]:
    """A letter is a role's first. `c` is a call, `C` one with a text, `p` two calls, and `e` an empty turn."""
    messages, waiting = [], list[str]()
    for place, letter in enumerate(shape):
        message: Message = {"role": _ROLES.get(letter, "assistant"), "content": "" if letter in "cpe" else "A text."}
        if letter in "cCp":
            waiting = [f"call_of_a_probe_{place}_{number}" for number in range(1 + (letter == "p"))]
            message["tool_calls"] = [{"id": each} for each in waiting]
        elif letter == "t":
            message["tool_call_id"] = waiting.pop(0)
        messages.append(message)
    return messages
