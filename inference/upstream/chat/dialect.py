"""Writes each body as one upstream needs it, and learns from that upstream's refusals.

A refusal can quote what a caller sent, or be about that call alone. So a lesson is remembered only once the changed
call has succeeded, and never against a field that the upstream has taken before.
"""

import hmac
import logging
import re
from typing import Any

from inference.interface.backend import EngineRequest
from inference.upstream.chat.adaptations import LEARNABLE, Adaptation, asks_for_cutting
from inference.upstream.chat.drafts import TOP, Draft, Lesson, Offer
from inference.upstream.chat.providers import Provider, Thinking
from inference.upstream.errors import RefusedError
from inference.upstream.refusals import any_of

Json = dict[str, Any]

MOST_REMEMBERED = 1000
KEY_LENGTH = 64  # the longest `prompt_cache_key` that OpenAI takes
THINKING_FIELDS = ("reasoning_effort", "thinking", "reasoning", "think", "enable_thinking", "chat_template_kwargs")
THINKING_KEYS = {"enable_thinking", "thinking", "type", "enabled", "effort", "max_tokens"}  # in those that are objects
ADDED_FIELDS = ("stream_options", "cache_salt", "prompt_cache_key", "truncation")

UNKNOWN_FIELD = any_of(
    "unknown|unrecogni[sz]ed|unexpected|unsupported|not support|n't support|not (permitted|allowed|accepted)",
    "extra (input|param|field)|additional propert",
)
BAD_VALUE = any_of(r"value|variant|one of|should be|invalid\b|mandatory|cannot be|only works|level|field required")
CONDITIONAL = any_of(r"\bwhen (?!extra-param)|tool|temperature|top_[pk]|max_tokens|signature|block|both|together")
SET_OFF = any_of(r"""(?:['"`.]|(?:[:,]|field|parameter|argument|property) )(\w+)""", r"""\b(\w+)(?=['"`:])""")
ABOUT_THINKING = any_of("think|reasoning")
# Claude wants its signed thinking back after a tool call, and its chat API never gave that out.
NO_SIGNED_THINKING = any_of("expected .thinking. or")

log = logging.getLogger(__name__)


class Dialect:
    def __init__(self, provider: Provider, model: str, extra_body: Json, secret: str) -> None:
        self.provider, self._model, self._extra_body, self._secret = provider, model, extra_body, secret
        self._lessons: set[Lesson] = set(provider.adaptations)
        self._accepted: set[Offer] = set()

    def chat(self, request: EngineRequest, index: int, tried: dict[Lesson, bool]) -> Draft:
        """`tried` has what this choice's refusals have suggested, and whether each would hold for other calls too."""
        params, provider = request.params, self.provider
        body = self._from_caller(params.forwarded or {})
        asked = body.pop("reins_thinking", None)
        own_spellings = {name: body.pop(name) for name in THINKING_FIELDS if asked and _is_switch(name, body)}
        salted = {name: body.pop(name) for name in ("cache_salt", *provider.salts) if body.get(name)}
        body |= {"max_tokens": params.max_tokens} if params.max_tokens else {}
        body |= {"seed": body["seed"] ^ index} if "seed" in body else {}  # or all choices would be the same
        draft = self._adapted(body | {"stream": True}, tried, params.may_omit_hints)
        draft.body["messages"] = [_with_history(message, provider.history) for message in draft.body["messages"]]
        draft.offer_hints()
        draft.body = _merged(draft.body, self._extra_body)
        self._salt(draft, request.cache_scope, salted)
        draft.offer("stream_options", [{"include_usage": True}] * provider.asks_for_usage)
        if asked:
            thinking = Thinking(asked["enabled"], asked.get("effort"), asked.get("budget"), params.max_tokens)
            for field, value in own_spellings.items():
                draft.offer(field, [value], by_value=True)
            for spelling in provider.thinking:
                _offer_thinking(draft, *spelling(thinking))
        return draft

    def vectors(self, body: Json, tried: dict[Lesson, bool]) -> Draft:
        if "messages" in body or "tools" in body:
            raise RefusedError("is sent `messages` and `tools` only in a chat", 400)
        draft = self._adapted(self._from_caller(body), tried, may_omit_hints=False)
        draft.body = _merged(draft.body, self._extra_body)
        if switch := self.provider.cut_switch:
            draft.offer(switch, [asks_for_cutting(body)])
        return draft

    def suggest(self, draft: Draft, words: str) -> dict[Lesson, bool]:
        """What to change after a refusal, and whether that would hold for other calls. Empty if nothing would help."""
        for each in LEARNABLE:
            is_asked = each not in draft.lessons and re.search(each.refusal, words, re.IGNORECASE)
            if is_asked and each.apply(draft.body) != draft.body:
                return {each: True}
        thinking = {offer for offer in draft.offers if offer.place == TOP and offer.field in THINKING_FIELDS}
        named = _named(draft.offers, words)
        if UNKNOWN_FIELD.search(words) and named - thinking:
            return dict.fromkeys(named - thinking, True)
        if own := {offer for offer in named if offer.field in (*ADDED_FIELDS, "reasoning_content")}:
            return dict.fromkeys(own, True)
        if refused := named & thinking or (thinking if ABOUT_THINKING.search(words) else set()):
            return _for_thinking(refused, thinking, words)
        if UNKNOWN_FIELD.search(words) and not _names_any(draft.body, words):
            added = {offer for offer in draft.offers if offer.place == TOP and offer.field in ADDED_FIELDS}
            return dict.fromkeys(sorted(added - self._accepted)[:1], True)
        return {}

    def confirm(self, draft: Draft, tried: dict[Lesson, bool]) -> None:
        """The upstream has begun to answer this draft."""
        if len(self._accepted) < MOST_REMEMBERED:
            self._accepted |= draft.offers | {offer._replace(value="") for offer in draft.offers}
        for lesson, is_lasting in tried.items():
            is_new = lesson not in self._lessons and lesson not in self._accepted
            if is_lasting and is_new and len(self._lessons) < MOST_REMEMBERED:
                self._lessons.add(lesson)
                if isinstance(lesson, Adaptation):
                    log.info("The upstream needs %s, and gets that from now on", lesson.name)
                else:
                    log.info(
                        "The upstream refuses %.60a, and is no longer sent that",
                        f"{lesson.field} {lesson.value}".strip(),
                    )

    def _from_caller(self, body: Json) -> Json:
        if reserved := next((name for name in self.provider.api.reserved if name in body), None):
            raise RefusedError(f"takes `{reserved}` only from the operator, in `extra_body`", 400)
        return body | {"model": self._model}

    def _adapted(self, body: Json, tried: dict[Lesson, bool], may_omit_hints: bool) -> Draft:
        lessons = self._lessons | tried.keys()
        for adaptation in sorted(each for each in lessons if isinstance(each, Adaptation)):
            body = adaptation.apply(body)
        return Draft(body, lessons, may_omit_hints)

    def _salt(self, draft: Draft, scope: str, given: Json) -> None:
        """A caller's own salt or key divides its scope further, and cannot reach into another's."""
        salt = hmac.new(self._secret.encode(), ascii((scope, given.get("cache_salt"))).encode(), "sha256").hexdigest()
        key = str(given.get("prompt_cache_key", ""))
        scoped = f"{salt[:16]}-{key}" if key else salt[:32]
        if len(scoped) > KEY_LENGTH:
            scoped = hmac.new(salt.encode(), ascii(key).encode(), "sha256").hexdigest()
        values = {"cache_salt": salt, "prompt_cache_key": scoped}
        if "cache_salt" in given:  # the caller relies on it, so a refusal of it is the caller's to see
            draft.body["cache_salt"] = salt
        for name in self.provider.salts if scope else ():
            if name == "prompt_cache_key" and key:
                key = scoped
                break
            if draft.offer(name, [values[name]]):
                break
        if key and "prompt_cache_key" not in draft.hints:
            draft.body.setdefault("prompt_cache_key", key)
        elif key and not draft.offer("prompt_cache_key", [key]):
            draft.omitted.add("prompt_cache_key")
        draft.is_isolated = self.provider.isolates and "cache_salt" in draft.body


def _is_switch(name: str, body: Json) -> bool:
    """Whether the caller has sent this field, and it says nothing that another spelling could not."""
    return name in body and (name != "chat_template_kwargs" or body[name].keys() <= THINKING_KEYS)


def _offer_thinking(draft: Draft, field: str, values: list[Any]) -> None:
    """An object that only has other settings, such as a template's, is joined by those for thinking."""
    given = draft.body.get(field)
    if isinstance(given, dict) and THINKING_KEYS.isdisjoint(given):
        del draft.body[field]
        draft.offer(field, (value for value in values if isinstance(value, dict)), by_value=True)
        draft.body[field] = draft.body.get(field, {}) | given
    else:
        draft.offer(field, values, by_value=True)


def _with_history(message: Json, fields: tuple[str, ...]) -> Json:
    if "reasoning_content" not in message:
        return message
    others = {name: value for name, value in message.items() if name != "reasoning_content"}
    return others | dict.fromkeys(fields, message["reasoning_content"])


def _merged(body: Json, extra: Json) -> Json:
    """Objects are merged, so that a caller's `provider.zdr` stands beside the operator's `provider.order`."""
    both = (name for name in extra if isinstance(extra[name], dict) and isinstance(body.get(name), dict))
    return body | extra | {name: _merged(body[name], extra[name]) for name in both}


def _plain(name: str) -> str:
    """xAI names fields in camel case."""
    return name.replace("_", "").lower()


def _is_distinct(name: str) -> bool:
    return "_" in name or name in ADDED_FIELDS


def _named(offers: set[Offer], words: str) -> set[Offer]:
    """A name like `user` or `reasoning` is also a word. It counts only where it is set off, and no other is named."""
    everywhere = set(map(_plain, re.findall(r"\w+", words)))
    set_off = {before or after for before, after in SET_OFF.findall(words)}
    named = {offer for offer in offers if _is_distinct(offer.field) and _plain(offer.field) in everywhere}
    named = named or {offer for offer in offers if offer.field in set_off}
    is_nested = bool(re.search(r"(messages|tools)[.\[]", words))
    return {offer for offer in named if (offer.place != TOP) == is_nested} or named


def _names_any(body: Json, words: str) -> bool:
    return not body.keys().isdisjoint(re.findall(r"\w+", words))


def _for_thinking(refused: set[Offer], sent: set[Offer], words: str) -> dict[Lesson, bool]:
    """If thinking cannot go with the rest of the call, the caller is told, unless another spelling still says it."""
    is_about_value = BAD_VALUE.search(words)
    if (is_about_value or UNKNOWN_FIELD.search(words)) and not CONDITIONAL.search(words):
        return {offer if is_about_value else offer._replace(value=""): True for offer in refused}
    if NO_SIGNED_THINKING.search(words):
        return {offer._replace(value=""): False for offer in refused}
    return {max(refused)._replace(value=""): False} if len(sent) > 1 else {}
