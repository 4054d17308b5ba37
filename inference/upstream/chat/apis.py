"""The routes of an upstream, and how bodies in OpenAI's form are written for them and read from them."""

import json
from typing import Any

from inference.upstream.errors import RefusedError

Json = dict[str, Any]

OLLAMA_OPTIONS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "seed", "stop")},
    **{name: name for name in ("frequency_penalty", "presence_penalty")},
    "repetition_penalty": "repeat_penalty",
    "max_tokens": "num_predict",
}


class ChatApi:
    """OpenAI's, which needs no translation."""

    chat_route, embed_route, rerank_route = "chat/completions", "embeddings", "rerank"
    reserved: tuple[str, ...] = ()  # fields that act on the whole server, so that only the operator may send them

    def write(self, body: Json) -> Json:
        return body

    def read_chunk(self, event: Json) -> Json:
        return event

    def read_vectors(self, reply: Json) -> Json:
        return reply


class OllamaApi(ChatApi):
    """Ollama's own. Its /v1 cannot be told not to cut a long prompt, nor to keep its start during a long output."""

    chat_route, embed_route = "/api/chat", "/api/embed"
    reserved = ("options", "keep_alive")

    def write(self, body: Json) -> Json:
        if "messages" not in body:
            return body
        options = {OLLAMA_OPTIONS[name]: value for name, value in body.items() if name in OLLAMA_OPTIONS}
        names = {
            call["id"]: call["function"]["name"] for each in body["messages"] for call in each.get("tool_calls") or ()
        }
        sent: Json = {name: value for name, value in body.items() if name not in OLLAMA_OPTIONS} | {
            "messages": [_ollama_message(message, names) for message in body["messages"]],
            "options": body.get("options", {}) | options,
            "truncate": False,
            "shift": False,
        }
        if wanted := sent.pop("response_format", None):
            sent["format"] = wanted.get("json_schema", {}).get("schema") or "json"
        return sent

    def read_chunk(self, event: Json) -> Json:
        message = event.get("message") or {}
        calls = [
            {"id": call.get("id"), "function": {name: call["function"].get(name) for name in ("name", "arguments")}}
            for call in message.get("tool_calls") or ()
        ]
        delta = {"content": message.get("content"), "reasoning": message.get("thinking"), "tool_calls": calls}
        reason = (event.get("done_reason") or "stop") if event.get("done") else None
        choice = {"delta": delta, "finish_reason": reason, "logprobs": {"content": event.get("logprobs")}}
        usage = {"prompt_tokens": event.get("prompt_eval_count"), "completion_tokens": event.get("eval_count", 0)}
        return {"choices": [choice], "usage": usage if reason else None}

    def read_vectors(self, reply: Json) -> Json:
        data = [{"embedding": each} for each in reply["embeddings"]]
        return {"data": data, "usage": {"prompt_tokens": reply.get("prompt_eval_count")}}


OPENAI_API, OLLAMA_API = ChatApi(), OllamaApi()


def _ollama_message(message: Json, names: dict[str, str]) -> Json:
    content = message.get("content") or ""
    sent = message | {"content": content}
    if isinstance(content, list):
        if other := next((part for part in content if part.get("type") not in ("text", "image_url")), None):
            raise RefusedError(f"takes only texts and images, and no part of the type: {other.get('type')}", 400)
        sent["content"] = "\n".join(part["text"] for part in content if part["type"] == "text")
        sent["images"] = [part["image_url"]["url"].partition(",")[2] for part in content if part["type"] != "text"]
    if calls := message.get("tool_calls"):
        sent["tool_calls"] = [call | {"function": _with_object(call["function"])} for call in calls]
    if name := names.get(message.get("tool_call_id", "")):
        sent["tool_name"] = name
    return sent


def _with_object(function: Json) -> Json:
    try:
        return function | {"arguments": json.loads(function["arguments"] or "{}")}
    except (ValueError, RecursionError):
        raise RefusedError("takes only tool calls whose arguments are JSON", 400) from None
