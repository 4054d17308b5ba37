"""Turns the Responses API's fields into the chat route's, reading earlier responses where they are named."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from requests_app.admission.messages import read_content, read_message
from requests_app.api.openai.responses import items, stored
from requests_app.auth.callers import Caller
from requests_app.core import database, limits
from requests_app.core.errors import ApiError, invalid, quoted

Message = dict[str, Any]


def as_chat(asked: dict[str, Any], caller: Caller) -> dict[str, Any]:
    """`conversation` is the messages without the instructions, which a later response does not inherit."""
    earlier = cache(partial(_earlier, caller))
    conversation: list[Message] = []
    if previous := asked.get("previous_response_id"):
        conversation, output = earlier(previous, "previous_response_id")
        conversation = _extended(conversation, ((item, "previous_response_id") for item in output))
    sent = asked.get("input", [])
    given = [{"role": "user", "content": sent}] if isinstance(sent, str) else sent
    conversation = _extended(conversation, _resolved(given, earlier))
    instructions = [{"role": "system", "content": asked["instructions"]}] if asked.get("instructions") else []
    if not conversation and not instructions:
        raise ApiError("missing_field", "`input` is required.", "input")

    effort = asked.get("reasoning", {}).get("effort")
    variables = (
        {"reasoning_effort": effort} | ({"enable_thinking": False} if effort == "none" else {}) if effort else {}
    )
    renamed = {"max_tokens": asked["max_output_tokens"]} if "max_output_tokens" in asked else {}
    return {
        **asked,
        **renamed,
        "conversation": conversation,
        "messages": instructions + conversation,
        "response_format": asked.get("text"),
        "logprobs": "message.output_text.logprobs" in asked.get("include", ()) or bool(asked.get("top_logprobs")),
        "chat_template_kwargs": variables | asked.get("chat_template_kwargs", {}),
    }


def _earlier(caller: Caller, public_id: str, param: str) -> tuple[list[Message], list[items.Item]]:
    """Its conversation and its output. Not even an operator builds on another user's."""
    with database.read_snapshot():
        request = stored.find(caller.own(), caller, public_id, param)
        if request.is_live:
            raise invalid(param, f"names {public_id}, which has not ended yet")
        return request.body.conversation or [], stored.response(request)["output"]


def _resolved(given: list[Any], earlier: Any) -> Iterator[tuple[items.Item, str]]:
    named: set[str] = set()
    for index, item in enumerate(given):
        param = f"input[{index}]"
        if not isinstance(item, dict):
            raise invalid(param, f"must be an object, not {quoted(item)}")
        if item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item and "id" in item):
            source = items.response_of(item.get("id"))
            named.add(source or "")
            if len(named) > limits.REFERRED_RESPONSES:
                raise invalid("input", f"may refer to the items of at most {limits.REFERRED_RESPONSES} responses")
            found = [each for each in earlier(source, param)[1] if each["id"] == item["id"]] if source else []
            if not found:
                raise ApiError("not_found", f"There is no item {quoted(item.get('id'))}.", param)
            [item] = found
        yield item, param


def _extended(conversation: list[Message], more: Iterator[tuple[items.Item, str]]) -> list[Message]:
    """An assistant's thinking, message and calls are separate items, and one chat message."""
    messages = list(conversation)
    for item, param in more:
        new, last = _message(item, param), messages[-1] if messages else {}
        follows_on = "tool_calls" in new or (new["content"] and not last.get("content") and "tool_calls" not in last)
        if new["role"] == last.get("role") == "assistant" and follows_on:
            calls = last.get("tool_calls", []) + new.get("tool_calls", [])
            messages[-1] = (
                last | {"content": last["content"] + new["content"]} | ({"tool_calls": calls} if calls else {})
            )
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
    if kind not in ("function_call", "function_call_output"):
        raise ApiError("unsupported_feature", f"`{param}` has type {quoted(kind)}, which is not supported.", param)
    for name in ("call_id", "name", "arguments") if kind == "function_call" else ("call_id",):
        if not isinstance(item.get(name), str):
            raise invalid(f"{param}.{name}", "must be a string")
    if kind == "function_call":
        call = {"id": item["call_id"], "type": "function", "function": {n: item[n] for n in ("name", "arguments")}}
        return read_message({"role": "assistant", "tool_calls": [call]}, param)
    return {
        "role": "tool",
        "tool_call_id": item["call_id"],
        "content": read_content(item.get("output"), f"{param}.output"),
    }
