"""Prepares a request for a chat upstream: whichever API it came by, it becomes a body of OpenAI's.

The body has all that the caller set and nothing else, because hosted APIs refuse fields that they do not know.
"""

from typing import Any

from inference.interface.card import EMBED
from inference.interface.params import ANSWER, SamplingParams
from requests_app.admission import schemas, thinking
from requests_app.admission.catalog import ServedModel
from requests_app.admission.costs import FORWARDED_BYTES, CallCosts
from requests_app.admission.fetching import Fetched, put_inline
from requests_app.admission.forwarded_messages import ForwardedMessages
from requests_app.admission.prepare import assemble
from requests_app.admission.requests import AnyRequest, Chat, GenerationRequest, PoolingRequest
from requests_app.admission.tools import Tool, allowed_tools
from requests_app.admission.unknown_fields import passed_on, require_no_addresses, unknown
from requests_app.core import json_text
from requests_app.core.errors import ApiError, quoted
from requests_app.lifecycle.changes import ANY_ENGINE, PreparedRequest
from requests_app.lifecycle.images import UsedImage
from requests_app.models import Request

Json = dict[str, Any]

TOKEN_CHARACTERS = 4  # for the estimate that stands until the upstream has counted
MEDIA_TOKENS = 1000  # of an image, or any other part that is not text
PASSED_ON = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("logit_bias", "stop", "stop_token_ids", "min_tokens", "ignore_eos", "seed", "cache_salt"),
)
# Reins could not tell whether an upstream that takes texts has honoured these, so each may have only this value.
_NEED_TOKENS = {
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids", "include_stop_str_in_output"], False),
    **dict.fromkeys(["prompt_logprobs", "allowed_token_ids"]),
    "skip_special_tokens": True,
}
_ALSO_THE_UPSTREAMS = ("store", "user", "chat_template_kwargs")  # Reins reads these, and passes them on too
_READ_ELSEWHERE = frozenset({"background", "reasoning_effort"})  # whichever route has them
# These would change how many results come back, or their form.
_POOLING_RESERVED = ("top_k", "output_dtype", "embedding_types", "embedding_type")
_TOOL_FIELDS = frozenset(  # that are read, in any API
    {"type", "function", "custom", "name", "description", "parameters", "input_schema", "strict"}
    | {"format", "execution", "input_examples", "defer_loading"}
)
_CHOICE_FIELDS = _TOOL_FIELDS | {"namespace", "allowed_tools", "mode", "tools", "disable_parallel_tool_use"}


def prepare_forwarded(request: AnyRequest, model: ServedModel, costs: CallCosts, fetched: Fetched) -> PreparedRequest:
    """Raises Unfetched if the request names a URL that `fetched` lacks."""
    used: list[UsedImage] = []
    if isinstance(request, PoolingRequest):
        params, tokens = _for_pooling(request)
    else:
        params, messages = _for_chat(request, model)
        schema_param = "tools" if request.schema is None else request.schema_param
        costs.compiling.require_checkable(list(params.checked_schemas.values()), schema_param)
        costs.add(FORWARDED_BYTES, params.n * len(json_text.dumps(params.forwarded)), "n")
        used = put_inline(messages.media, fetched, request.context.caller, costs, params.n)
        tokens = params.n * _estimate(params.forwarded or {})  # Each choice is a call of its own.
    return assemble(request, model, costs, params, [], ANY_ENGINE, max(1, tokens), used)


def estimate_tokens(chat: Chat) -> int:
    """Reins has no tokenizer for the upstream, and the chat route has no way to count."""
    messages, tools = ForwardedMessages(chat.messages, chat.param), allowed_tools(chat.tools, chat.tool_choice)
    return _estimate({"messages": messages.messages} | (_offer(tools, chat) if tools else {}))


def _for_pooling(request: PoolingRequest) -> tuple[SamplingParams, int]:
    sent = request.context.body
    body = passed_on(sent, request.understood, _POOLING_RESERVED)
    if request.task == EMBED:
        body["input"] = request.inputs
    else:
        documents = sent[request.param]
        has_more = any(isinstance(each, dict) and len(each) > 1 for each in documents)
        require_no_addresses(documents if has_more else [], request.param)
        body |= {"documents": documents if has_more else request.inputs, "query": request.query}
    wanted = {name: sent.get(name) for name in ("user", "input_type")}
    wanted |= {"dimensions": request.dimensions, "prompt_name": request.prompt_name}
    wanted["max_tokens_per_doc"] = request.document_tokens
    if request.most_tokens or (request.truncates and not request.document_tokens):
        wanted["truncate_prompt_tokens"] = request.most_tokens or -1
    length = sum(map(len, request.inputs)) + len(request.query) * len(request.inputs)
    tokens = length // TOKEN_CHARACTERS if isinstance(request.inputs[0], str) else length
    return SamplingParams(task=request.task, forwarded=body | {k: v for k, v in wanted.items() if v}), tokens


def _for_chat(request: GenerationRequest, model: ServedModel) -> tuple[SamplingParams, ForwardedMessages]:
    chat, sampling = request.chat, request.sampling
    if request.suffix:
        raise _unsupported("suffix", model, "takes only conversations, and cannot fill in the middle")
    if chat is None:
        raise _unsupported("prompt", model, "takes only conversations. Send `messages` to /v1/chat/completions")
    if chat.ending != "reply":
        raise _unsupported(chat.param, model, "can only start a new turn, and cannot continue the last message")
    for name, harmless in _NEED_TOKENS.items():
        if sampling.get(name, harmless) != harmless:
            raise _unsupported(name, model, "gives no token ids")
    if "constraint" in sampling:
        raise _unsupported("structured_outputs", model, "can be held only to JSON")
    if chat.tools.omitted and request.context.endpoint == Request.Endpoint.CHAT:
        raise _unsupported("tools", model, f"is offered only functions, and not {chat.tools.omitted[0]}")
    _require_plain_choice(request.context.body.get("tool_choice"), model)
    messages = ForwardedMessages(chat.messages, chat.param)
    body = {"messages": messages.messages, **_other_fields(request)}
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
        may_omit_hints=request.context.endpoint in (Request.Endpoint.RESPONSES, Request.Endpoint.MESSAGES),
    )
    return params, messages


def _require_plain_choice(choice: Any, model: ServedModel) -> None:
    """A choice becomes a shorter list of tools, so there is no place for more."""
    if not isinstance(choice, dict):
        return
    for each in choice, choice.get("function"), choice.get("allowed_tools"):
        if isinstance(each, dict) and (names := unknown(each, _CHOICE_FIELDS)):
            raise _unsupported("tool_choice", model, f"cannot be sent its field {quoted(min(names))}. Leave it out")


def _other_fields(request: GenerationRequest) -> Json:
    """The request's fields that SamplingParams does not have."""
    sent = request.context.body
    read = {name: sent.get(name) for name in _ALSO_THE_UPSTREAMS} | request.sent_fields
    read[thinking.FIELD] = thinking.wanted_in(sent)
    fields = passed_on(sent, request.understood | _READ_ELSEWHERE, [thinking.FIELD])
    return fields | {name: value for name, value in read.items() if value not in (None, "", {})}


def _offer(tools: list[Tool], chat: Chat) -> Json:
    """Not every server can be told which tool to call, so it is offered only those that it may call."""
    choice = {"tool_choice": "required"} if chat.tool_choice.mode == "required" else {}
    offer = {"tools": list(map(_tool, tools)), **choice}
    return offer | ({"parallel_tool_calls": False} if chat.tool_choice.is_single else {})


def _tool(tool: Tool) -> Json:
    function = tool.for_template["function"] | ({"strict": True} if tool.is_strict else {})
    if isinstance(inner := tool.sent.get("function") or tool.sent.get("custom"), dict):
        function |= unknown(inner, _TOOL_FIELDS)
    return {"type": "function", "function": function} | unknown(tool.sent, _TOOL_FIELDS)


def _estimate(body: Json) -> int:
    length = len(json_text.dumps(body["tools"])) if "tools" in body else 0
    for message in body["messages"]:
        content = message["content"] or ""
        for part in [{"text": content}] if isinstance(content, str) else content:
            text = part.get("text") if isinstance(part, dict) else None
            length += _length(text) if isinstance(text, str) else MEDIA_TOKENS * TOKEN_CHARACTERS
        length += _length(message.get("reasoning_content", ""))
        length += sum(_length(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
    return length // TOKEN_CHARACTERS + 4 * len(body["messages"])


def _length(text: str) -> int:
    """It counts bytes, since a character of most other scripts takes more tokens than a Latin letter."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _unsupported(param: str, model: ServedModel, cause: str) -> ApiError:
    return ApiError("unsupported_feature", f"`{param}`: the upstream of {model.name} {cause}.", param)
