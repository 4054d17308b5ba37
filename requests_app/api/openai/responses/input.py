"""The body of a call to /v1/responses. It is translated into a chat, with the earlier responses that it names."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from requests_app.admission import catalog
from requests_app.admission.requests import GenerationRequest, RequestContext
from requests_app.admission.tools import ToolSet
from requests_app.api.openai.bodies import ChatFields, GenerationBody, TokenLimit
from requests_app.api.openai.formats import TextOptions, in_chat_form
from requests_app.api.openai.messages import read_content, read_message, read_parts
from requests_app.api.openai.responses import items
from requests_app.api.openai.responses.earlier import EarlierResponses
from requests_app.api.openai.responses.repeated import conversation_in
from requests_app.api.openai.tools import SEARCH, add_tools, flat_name
from requests_app.api.validation import Body, ShortText, require_short
from requests_app.auth.callers import Caller
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, quoted

Message = dict[str, Any]

LOGPROBS = "message.output_text.logprobs"  # as `include` names them

# Each kind of call, and the strings that it must have.
_CALLS = {"function_call": ("name", "arguments"), "custom_tool_call": ("name", "input"), "tool_search_call": ()}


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

    def translate(self, context: RequestContext) -> GenerationRequest:
        if context.body.get("prompt") is not None:
            raise ApiError("unsupported_feature", "Stored prompts are not supported. Send `input`.", "prompt")
        for name in ("metadata", "reasoning", "text", "tool_choice"):  # every reply repeats them as they were sent
            require_short(context.body.get(name), 2 * limits.SCHEMA_BYTES, name)
        # The conversation is stored without the instructions, because a later response does not inherit them.
        conversation, brought = self._conversation(context.caller)
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = instructions + conversation
        if brought:  # These are stored as one more message, which no template is given.
            conversation.append({"role": "system", "content": "", "tools": brought})
        if not self.generate and not any(message["role"] == "user" for message in messages):
            messages.append({"role": "user", "content": ""})  # Many templates refuse a chat that has no user's message.
        if not messages:
            raise ApiError("missing_field", "`input` is required.", "input")

        has_logprobs = self.top_logprobs or LOGPROBS in self.include
        request = self.request(
            context,
            "max_output_tokens",
            self.top_logprobs if has_logprobs else None,
            chat=self.chat(messages, "input", self.reasoning.get("effort")),
            schema=self.text,
            sent_format=None if self.text is None else in_chat_form(context.body["text"]["format"]),
            schema_param="text.format",
            conversation=conversation,
        )
        return request if self.generate else _as_warm_up(request)

    def _conversation(self, caller: Caller) -> tuple[list[Message], list[Any]]:
        """Returns the messages, and the lists of tools that items have brought. Those join the body's own."""
        earlier, messages, brought = EarlierResponses(caller), list[Message](), list[Any]()
        before: list[items.Item] = []
        param = "conversation" if self.conversation else "previous_response_id"
        if self.conversation and self.previous_response_id:
            raise invalid("conversation", "cannot be sent with `previous_response_id`")
        if self.conversation:
            before = earlier.conversation(self.conversation, param)
        elif self.previous_response_id:
            messages, before = earlier.continued(self.previous_response_id, param)
            if messages and "tools" in messages[-1]:
                before[:0] = [{"type": "additional_tools", "tools": each} for each in messages.pop()["tools"]]
        for given in ((item, param) for item in before), _resolved(self.input, earlier, "input"):
            _extended(messages, _with_tools_added(given, self.tools, brought))
        return messages, brought


def checked_items(given: list[Any], caller: Caller) -> list[items.Item]:
    """Checks the items that are to join a conversation, as a response would. It replaces references by their items."""
    found = list(_resolved(given, EarlierResponses(caller), "items"))
    _extended([], _with_tools_added(iter(found), ToolSet(), []))
    return [item for item, _ in found]


def _as_warm_up(request: GenerationRequest) -> GenerationRequest:
    """An engine reads the prompt into its cache, and stops. A chat upstream must be asked for at least one token."""
    limit = 1 if catalog.resolve(request.context.model).card.forwards else 0
    sampling = {name: value for name, value in request.sampling.items() if name != "min_tokens"}
    return replace(request, sampling=sampling | {"max_tokens": limit, "top_logprobs": None})


def _resolved(given: list[Any], earlier: EarlierResponses, field: str) -> Iterator[tuple[items.Item, str]]:
    """Each item, with the name for an error about it. A reference is replaced by the item that it names."""
    for index, item in enumerate(given):
        param = f"{field}[{index}]"
        if not isinstance(item, dict):
            raise invalid(param, f"must be an object, not {quoted(item)}")
        yield earlier.item(item.get("id"), param) if items.is_reference(item) else item, param


def _with_tools_added(
    given: Iterator[tuple[items.Item, str]], tools: ToolSet, brought: list[Any]
) -> Iterator[tuple[items.Item, str]]:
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
            yield item | {"type": "function_call_output", "output": output}, param


def _extended(messages: list[Message], more: Iterator[tuple[items.Item, str]]) -> list[Message]:
    """Appends the items as messages. An assistant's reasoning, message and call items are merged into one."""
    for item, param in more:
        new, last = _message(item, param), messages[-1] if messages else {}
        follows_on = "tool_calls" in new or "tool_calls" in last or (new["content"] and not last.get("content"))
        if new["role"] == last.get("role") == "assistant" and follows_on:
            for name in new.keys() & {"content", "reasoning_content"}:
                last[name] = "\n".join(filter(None, [last.get(name), new[name]]))
            if "tool_calls" in new:
                last.setdefault("tool_calls", []).extend(new["tool_calls"])
        else:
            messages.append(new)
    return messages


def _message(item: items.Item, param: str) -> Message:
    kind = item.get("type") or "message"
    if kind == "message":
        return read_message({name: item.get(name) for name in ("role", "content")}, param)
    if kind == "reasoning":
        thinking = read_content(item.get("content") or item.get("summary"), f"{param}.content")
        return {"role": "assistant", "content": "", "reasoning_content": thinking}
    if kind not in (*_CALLS, "function_call_output", "custom_tool_call_output"):
        raise ApiError("unsupported_feature", f"`{param}` has type {quoted(kind)}, which is not supported.", param)
    for name in ("call_id", *_CALLS.get(kind, ())):
        if not isinstance(item.get(name), str):
            raise invalid(f"{param}.{name}", "must be a string")
    if kind not in _CALLS:
        output = read_parts(item.get("output"), f"{param}.output")
        return {"role": "tool", "tool_call_id": item["call_id"], "content": output}
    function = {
        "name": SEARCH if kind == "tool_search_call" else flat_name(item["name"], item.get("namespace")),
        "arguments": {"input": item["input"]} if kind == "custom_tool_call" else item.get("arguments"),
    }
    call = {"id": item["call_id"], "type": "function", "function": function}
    return read_message({"role": "assistant", "tool_calls": [call]}, param)
