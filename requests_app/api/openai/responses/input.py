"""The body of a call to /v1/responses. It is translated into a chat, with the earlier responses that it names."""

from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from requests_app.admission.requests import GenerationRequest, RequestContext
from requests_app.admission.tools import ToolSet
from requests_app.admission.unknown_fields import unknown
from requests_app.admission.warm_ups import as_warm_up
from requests_app.api.openai.bodies import ChatFields, GenerationBody, TokenLimit
from requests_app.api.openai.formats import TextOptions, in_chat_form
from requests_app.api.openai.responses import items
from requests_app.api.openai.responses.earlier import EarlierResponses, Past
from requests_app.api.openai.responses.history import History, as_listed
from requests_app.api.openai.responses.item_messages import OUTPUTS, Named, extend
from requests_app.api.openai.responses.repeated import conversation_in
from requests_app.api.openai.responses.transcripts import Message, Transcript, tools_message
from requests_app.api.openai.tools import add_tools
from requests_app.api.validation import Body, ShortText, require_short
from requests_app.auth.callers import Caller
from requests_app.core import database, limits
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.core.reply_memory import Meter
from requests_app.models import Conversation

LOGPROBS = "message.output_text.logprobs"  # as `include` names them


def _read_input(sent: Any) -> list[Any]:
    if not isinstance(sent, str | list):
        raise ValueError(f"must be a string or a list of items, not {quoted(sent)}")
    return items.as_list(sent)


def _read_conversation(sent: Any) -> str:
    if not (public_id := conversation_in({"conversation": sent})):
        raise ValueError(f'must be a conversation\'s id, or {{"id": …}}, not {quoted(sent)}')
    return public_id


class ResponseOptions(Body):
    """The fields that shape a reply. They can be read alone, as a retry gets its reply even if the rest is refused."""

    stream: bool = False
    background: bool = False


class ResponseBody(ResponseOptions, ChatFields, GenerationBody):
    without_effect = ("truncation", "max_tool_calls", "stream_options")

    input: Annotated[Any, PlainValidator(_read_input, str | list[dict[str, Any]])] = []
    instructions: str = ""
    previous_response_id: ShortText = ""
    conversation: Annotated[Any, PlainValidator(_read_conversation, str | dict[str, Any])] = None
    generate: bool = True
    max_output_tokens: TokenLimit | None = None
    text: TextOptions = None
    include: list[str] = Field([], max_length=100, fail_fast=True)
    reasoning: dict[str, Any] = {}
    metadata: dict[str, Any] = {}

    def translate(self, context: RequestContext, stored: Transcript | None = None) -> GenerationRequest:
        """To translate a recorded body again, give its transcript. What it continued may have changed since."""
        if context.body.get("prompt") is not None:
            raise ApiError("unsupported_feature", "Stored prompts are not supported. Send `input`.", "prompt")
        for name in ("metadata", "reasoning", "text", "tool_choice"):  # every reply repeats them as they were sent
            require_short(context.body.get(name), 2 * limits.SCHEMA_BYTES, name)
        earlier = EarlierResponses(context.caller, context.blank_after is None, context.held)
        past = Past(stored) if stored else self._past(earlier)
        # The conversation is stored without the instructions, because a later response does not inherit them.
        conversation, brought = self._conversation(past, [] if stored else _resolved(self.input, earlier, "input"))
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = instructions + conversation
        history = None if any(map(items.is_reference, self.input)) else past.history
        passage = past.stored and past.stored.passage_for(conversation, history)
        if not self.generate and not any(message["role"] == "user" for message in messages):
            messages.append({"role": "user", "content": ""})  # Many templates refuse a chat that has no user's message.
        if not messages:
            raise ApiError("missing_field", "`input` is required.", "input")

        text = context.body.get("text") or {}
        has_logprobs = self.top_logprobs or LOGPROBS in self.include
        request = self.request(
            context,
            "max_output_tokens",
            self.top_logprobs if has_logprobs else None,
            chat=self.chat(messages, "input", self.reasoning.get("effort")),
            schema=self.text,
            sent_format=None if self.text is None else in_chat_form(context.body["text"]["format"]),
            schema_param="text.format",
            conversation=([] if passage else conversation) + tools_message(brought),
            passage=passage,
            sources=tuple(earlier.sources.values()),
            sent_fields={
                "verbosity": text.get("verbosity"),
                "text": unknown(text, frozenset({"format", "verbosity"})),
                "reasoning": unknown(self.reasoning, frozenset({"effort", "summary", "generate_summary"})),
            },
        )
        return request if self.generate else as_warm_up(request)

    def _past(self, earlier: EarlierResponses) -> Past:
        if self.conversation and self.previous_response_id:
            raise invalid("conversation", "cannot be sent with `previous_response_id`")
        if self.conversation:
            past = earlier.conversation(self.conversation, "conversation", _ids_of(self.input))
        elif self.previous_response_id:
            past = earlier.continued(self.previous_response_id, "previous_response_id")
        else:
            return Past()
        _require_new(self.input, past.ids, "input")
        return past

    def _conversation(self, past: Past, own: Iterable[Named]) -> tuple[list[Message], list[Any]]:
        """Returns the messages, and the lists of tools that items have brought. Those join the body's own."""
        messages, brought = past.start.to_extend(), list[Any]()
        param = "conversation" if self.conversation else "previous_response_id"
        before = [*({"type": "additional_tools", "tools": each} for each in past.start.tools), *past.items]
        extend(messages, _with_tools_added(((item, param) for item in before), self.tools, brought))
        calls = [call.get("id") for message in messages for call in message.get("tool_calls", ())]
        extend(messages, _answering_calls(_with_tools_added(own, self.tools, brought), reversed(calls)))
        return messages, brought


def checked_items(
    given: list[Any], caller: Caller, conversation: Conversation | None = None
) -> tuple[list[items.Item], dict[str, int]]:
    """Checks the items that are to join a conversation, as a response would, and gives each a new id.

    It replaces references by their items. It also returns the response that each of those is from, by the new id.
    """
    earlier = EarlierResponses(caller)
    found = list(_resolved(given, earlier, "items"))
    with database.read_snapshot():
        history = conversation and History(conversation, Meter().count)
        _require_new(given, history.among(_ids_of(given)) if history else (), "items")
        before = (item.get("call_id") for item in (history.items(newest_first=True) if history else ()))
        extend([], _answering_calls(_with_tools_added(found, ToolSet(), []), before))
    listed = [as_listed(item) for item, _ in found]
    copies = ((new["id"], sent["id"]) for new, sent in zip(listed, given, strict=True) if items.is_reference(sent))
    return listed, {new: earlier.sources[items.response_of(old) or ""] for new, old in copies}


def _ids_of(given: list[Any]) -> dict[str, int]:
    """The place of each item that has an id."""
    return {item["id"]: at for at, item in enumerate(given) if isinstance(item, dict) and type(item.get("id")) is str}


def _require_new(given: list[Any], known: Collection[str], field: str) -> None:
    last_places = _ids_of(given)
    for at, item in enumerate(given):
        for item_id in _ids_of([item]):
            if item_id in known:
                raise invalid(
                    f"{field}[{at}]", f"is the item {item_id}, which the conversation has. Send only new items"
                )
            if last_places[item_id] != at:
                raise invalid(f"{field}[{last_places[item_id]}]", f"has the same id as `{field}[{at}]`")


def _answering_calls(given: Iterable[Named], before: Iterator[Any]) -> Iterator[Named]:
    """Passes the items on, and raises at a tool's output that has no call before it.

    `before` has the ids of the earlier calls, and is read only as far as is needed.
    """
    calls: set[str] = set()
    for item, param in given:
        if isinstance(call_id := item.get("call_id"), str):
            while item.get("type") in OUTPUTS and call_id not in calls:
                if (earlier := next((each for each in before if isinstance(each, str)), None)) is None:
                    raise invalid(f"{param}.call_id", f"is {quoted(call_id)}, and no tool call before it has that id")
                calls.add(earlier)
            calls.add(call_id)
        yield item, param


def _resolved(given: list[Any], earlier: EarlierResponses, field: str) -> Iterator[Named]:
    """Each item, with the name for an error about it. A reference is replaced by the item that it names."""
    for index, item in enumerate(given):
        param = f"{field}[{index}]"
        if not isinstance(item, dict):
            raise invalid(param, f"must be an object, not {quoted(item)}")
        yield earlier.item(item.get("id"), param) if items.is_reference(item) else item, param


def _with_tools_added(given: Iterable[Named], tools: ToolSet, brought: list[Any]) -> Iterator[Named]:
    """Two kinds of item bring tools, which join `tools`. Each item's list is also appended to `brought`."""
    for item, param in given:
        if item.get("type") not in ("additional_tools", "tool_search_output"):
            yield item, param
            continue
        found = add_tools(ToolSet(), item.get("tools"), f"{param}.tools")
        brought.append(item.get("tools"))
        tools.update(found, f"{param}.tools")
        if item["type"] == "tool_search_output":
            output = f"These tools are now available: {', '.join(found.by_name) or 'none'}."
            yield {"type": "function_call_output", "call_id": item.get("call_id"), "output": output}, param
