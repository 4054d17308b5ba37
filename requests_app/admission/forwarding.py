"""Prepares a request for a chat upstream: whichever API it came by, it becomes a body of OpenAI's.

The body has only what the caller set, because hosted APIs refuse fields that they do not know.
"""

import json
from collections.abc import Iterator
from typing import Any

from inference.interface.card import EMBED
from inference.interface.params import ANSWER, SamplingParams
from requests_app.admission import schemas
from requests_app.admission.catalog import ServedModel
from requests_app.admission.costs import FORWARDED_BYTES, CallCosts
from requests_app.admission.images import Part
from requests_app.admission.prepare import assemble
from requests_app.admission.requests import AnyRequest, Chat, GenerationRequest, PoolingRequest
from requests_app.admission.tools import Tool, allowed_tools
from requests_app.core import json_text
from requests_app.core.errors import ApiError
from requests_app.lifecycle.changes import ANY_ENGINE, PreparedRequest

Json = dict[str, Any]

TOKEN_CHARACTERS = 4  # for the estimate that stands until the upstream has counted
IMAGE_TOKENS = 1000
PASSED_ON = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("logit_bias", "stop", "stop_token_ids", "min_tokens", "ignore_eos", "seed", "cache_salt"),
)


def prepare_forwarded(request: AnyRequest, model: ServedModel, costs: CallCosts) -> PreparedRequest:
    if isinstance(request, PoolingRequest):
        params, tokens = _for_pooling(request)
    else:
        params, tokens = _for_chat(request, model)
        costs.add(FORWARDED_BYTES, params.n * len(json_text.dumps(params.forwarded)), "n")
        schema_param = "tools" if request.schema is None else request.schema_param
        costs.compiling.require_checkable(list(params.checked_schemas.values()), schema_param)
    return assemble(request, model, costs, params, [], ANY_ENGINE, max(1, tokens))


def _for_pooling(request: PoolingRequest) -> tuple[SamplingParams, int]:
    body: Json = {request.param: request.inputs} | ({} if request.task == EMBED else {"query": request.query})
    wanted = {"dimensions": request.dimensions, "prompt_name": request.prompt_name, "input_type": request.input_type}
    wanted["max_tokens_per_doc"] = request.document_tokens
    if request.most_tokens or (request.truncates and not request.document_tokens):
        wanted["truncate_prompt_tokens"] = request.most_tokens or -1
    length = sum(map(len, request.inputs)) + len(request.query) * len(request.inputs)
    tokens = length // TOKEN_CHARACTERS if isinstance(request.inputs[0], str) else length
    return SamplingParams(task=request.task, forwarded=body | {k: v for k, v in wanted.items() if v}), tokens


def _for_chat(request: GenerationRequest, model: ServedModel) -> tuple[SamplingParams, int]:
    chat, sampling = request.chat, request.sampling
    if chat is None:
        raise _unsupported("prompt", model, "takes only conversations. Send `messages` to /v1/chat/completions")
    if chat.ending != "reply":
        raise _unsupported(chat.param, model, "can only start a new turn, and cannot continue the last message")
    if sampling.get("return_token_ids"):
        raise _unsupported("return_token_ids", model, "gives no token ids")
    body = {"messages": list(_messages(chat.messages)), **chat.sent_options}
    body |= {name: sampling[name] for name in PASSED_ON if sampling.get(name) not in (None, "", [], {})}
    if body.get("seed") == -1:
        del body["seed"]
    if (top_logprobs := sampling.get("top_logprobs")) is not None:
        body |= {"logprobs": True, "top_logprobs": max(1, top_logprobs)}
    checked = {} if request.schema is None else {ANSWER: request.schema}
    if request.schema is not None:
        body["response_format"] = request.sent_format
    if tools := allowed_tools(chat.tools, chat.tool_choice):
        body |= _offer(tools, chat)
        checked |= {tool.name: schemas.for_arguments(tool.parameters) for tool in tools if tool.is_strict}
    params = SamplingParams(
        max_tokens=sampling.get("max_tokens"),
        stop=sampling.get("stop", []),
        n=sampling.get("n", 1),
        top_logprobs=top_logprobs,
        parallel_tool_calls=not chat.tool_choice.is_single,
        must_call=chat.tool_choice.mode == "required",
        checked_schemas=checked,
        tool_origins={tool.name: tool.origin for tool in tools if tool.origin},
        forwarded=body,
    )
    return params, _estimate(body)


def _offer(tools: list[Tool], chat: Chat) -> Json:
    """Not every server can be told which tool to call, so it is offered only those that it may call."""
    offered = [tool.for_template for tool in tools]
    for tool, sent in zip(tools, offered, strict=True):
        sent["function"] |= {"strict": True} if tool.is_strict else {}
    choice = {"tool_choice": "required"} if chat.tool_choice.mode == "required" else {}
    return {"tools": offered, **choice} | ({"parallel_tool_calls": False} if chat.tool_choice.is_single else {})


def _messages(messages: list[Json]) -> Iterator[Json]:
    """A tool's result can hold only text, so its images follow the results in a message from the user."""
    images: list[Json] = []
    call_id = ""
    for index, message in enumerate(messages):
        sent = message | {"role": "system" if message["role"] == "developer" else message["role"]}
        if isinstance(parts := message["content"], list):
            sent["content"] = [_part(part) for part in parts if part]
        if message["role"] == "tool":
            sent.setdefault("tool_call_id", call_id)  # a legacy function call has no id
            if isinstance(parts, list):
                images += [_part(part) for part in parts if isinstance(part, dict)]
                sent["content"] = "\n".join(part if isinstance(part, str) else "[image]" for part in parts)
        if calls := message.get("tool_calls"):
            calls = [_call(call, f"call_{index}_{number}") for number, call in enumerate(calls)]
            sent, call_id = sent | {"content": sent["content"] or None, "tool_calls": calls}, calls[-1]["id"]
        yield sent
        if images and [each["role"] for each in messages[index + 1 : index + 2]] != ["tool"]:
            yield {"role": "user", "content": images}
            images = []


def _part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": part["image_url"]}


def _call(call: Json, spare_id: str) -> Json:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call.get("id") or spare_id, "type": "function", "function": {"name": name, "arguments": text}}


def _estimate(body: Json) -> int:
    length = len(json_text.dumps(body["tools"])) if "tools" in body else 0
    for message in body["messages"]:
        content = message["content"] or ""
        parts: list[Json] = [{"text": content}] if isinstance(content, str) else content
        for part in parts:
            length += len(part["text"]) if "text" in part else IMAGE_TOKENS * TOKEN_CHARACTERS
        length += sum(len(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
    return length // TOKEN_CHARACTERS + 4 * len(body["messages"])


def _unsupported(param: str, model: ServedModel, cause: str) -> ApiError:
    return ApiError("unsupported_feature", f"`{param}`: the upstream of {model.name} {cause}.", param)
