"""Prepares a request for the queue.

Preparing resolves its parameters and tokenizes its prompts. It writes nothing, so a refusal needs no undoing.
"""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from django.conf import settings

from inference.interface.card import SPECULATION, Limits, ModelCard
from inference.interface.errors import PromptError, PromptTooLongError
from inference.interface.images import PromptImage
from inference.interface.params import ANSWER, SamplingParams
from inference.text.formats import format_of
from inference.text.prompts import PromptEncoder
from requests_app.admission.catalog import ServedModel
from requests_app.admission.costs import ECHO_LOGPROBS, PROMPT_TOKENS, STORED_BYTES, STREAMED_PROMPT_TOKENS, CallCosts
from requests_app.admission.fetching import Fetched
from requests_app.admission.loosening import loosened, needs_check
from requests_app.admission.prompt_images import ChatImages, read_images
from requests_app.admission.requests import AnyRequest, Chat, GenerationRequest
from requests_app.admission.tools import params_for
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid, too_long
from requests_app.lifecycle.changes import PreparedRequest
from requests_app.lifecycle.images import UsedImage
from requests_app.models import Request

LINE_PRIORITY = 2**31 - 1  # the last in the queue, for the lines of batches


def prepare_generation(
    request: GenerationRequest, model: ServedModel, costs: CallCosts, fetched: Fetched
) -> PreparedRequest:
    """Raises Unfetched if the request names an image's URL that `fetched` lacks."""
    encoder = model.encoder
    shown = read_images(request.chat.messages if request.chat else [], encoder.card, request.context.caller, fetched)
    answer = request.schema and loosened(request.schema)
    params = _resolve_params(request, answer, encoder.card)
    if request.suffix:
        request, params = _for_infilling(request, params, model)
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        if named := getattr(params, name):
            with prompt_errors(name):
                encoder.check_tokens(named)
    schema_param = "tools" if request.schema is None and not params.constraint else request.schema_param
    costs.add_choices(params, request.choice_count, schema_param)
    prompts, places = [], list[PromptImage]()
    for tokens, own_places in _tokenize(request, shown, params, encoder):
        places += own_places
        costs.add(PROMPT_TOKENS, len(tokens), request.chat.param if request.chat else "prompt")
        if params.prompt_logprobs is not None:
            costs.add(
                ECHO_LOGPROBS,
                len(tokens) * max(1, params.prompt_logprobs) * (1 if request.chat else params.n),
                "prompt_logprobs",
            )
        if params.return_token_ids and request.context.transport == Request.Transport.SSE and not request.chat:
            costs.add(STREAMED_PROMPT_TOKENS, len(tokens) * params.n, "return_token_ids")
        prompts.append(tokens)
    if request.prediction and SPECULATION in encoder.card.features:
        params = replace(params, prediction=encoder.prediction(request.prediction))
        costs.add(PROMPT_TOKENS, len(params.prediction), "prediction")
    if request.echo:
        echoes = []
        for sent, tokens in zip(request.prompts.values(), prompts, strict=True):
            echoes.append(sent if isinstance(sent, str) else encoder.decode(sent))
            costs.add_echo(params, echoes[-1], len(tokens))
        params = replace(params, echoes=echoes)
    elif request.chat:
        with prompt_errors(request.chat.param):
            params, prompts[0] = _with_thinking(params, prompts[0], request.chat, encoder)
        if request.is_verbatim:  # The template has had the tools, and nothing is parsed.
            params = replace(params, tools=[], thinking=None)
    costs.compiling.check(answer, request.schema_param)
    costs.compiling.check(params.schema, "tools")
    costs.compiling.check(params.constraint and list(params.constraint), request.schema_param)
    if params.call_schemas is not None:
        costs.compiling.check([format_of(encoder.card).syntaxes[0].name, params.call_schemas], "tools")
    costs.compiling.require_checkable(list(params.checked_schemas.values()), schema_param)

    needs, files = model.needs(params, prompts, bool(places)), {file.digest: file for file in shown.files.values()}
    files |= {file.digest: file for file in shown.files.values() if file.data}
    costs.add(STORED_BYTES, sum(len(file.data or b"") for file in files.values()), None)
    used = [UsedImage(files[place.digest], place) for place in places]
    return assemble(shown.for_the_record(request), model, costs, params, prompts, needs, images=used)


def assemble(
    request: AnyRequest,
    model: ServedModel,
    costs: CallCosts,
    params: SamplingParams,
    prompts: list[list[int]],
    needs: Limits,
    estimated_tokens: int | None = None,
    images: Sequence[UsedImage] = (),
) -> PreparedRequest:
    """The last step for every kind of request."""
    context, generation = request.context, request if isinstance(request, GenerationRequest) else None
    if context.label and len(context.label) > limits.NAME_LENGTH:  # a label in the body has been checked already
        raise too_long("X-Request-Id", context.label, limits.NAME_LENGTH)
    if context.session and len(context.session) > limits.NAME_LENGTH:
        raise too_long(settings.REINS_SESSION_HEADER or "X-Session-Id", context.session, limits.NAME_LENGTH)
    if context.named_end_user and len(context.named_end_user) > limits.NAME_LENGTH:
        raise too_long(settings.REINS_END_USER_HEADER, context.named_end_user, limits.NAME_LENGTH)
    prepared = PreparedRequest(
        public_id=context.public_id,
        endpoint=context.endpoint,
        transport=context.transport,
        background=context.background,
        label=context.label,
        session=context.session,
        conversation_id=context.conversation,
        continues=context.continues,
        traceparent=context.traceparent,
        batch=context.batch,
        custom_id=context.custom_id,
        omitted_tools=tuple(generation.chat.tools.omitted) if generation and generation.chat else (),
        end_user=context.end_user,
        by_front_end=bool(context.named_end_user),
        blank_after=context.blank_after,
        model=model.name,
        revision_id=model.revision_id,
        priority=_priority(request),
        timeout=request.timeout,
        input=context.body,
        params=params,
        prompts=prompts,
        conversation=generation.conversation if generation else None,
        passage=generation.passage if generation else None,
        sources=generation.sources if generation else (),
        weights=model.weights,
        needs=needs,
        estimated_tokens=estimated_tokens,
        adapter=model.adapter,
        base=model.base,
        images=images,
    )
    costs.add(STORED_BYTES, sum(len(column or "") for column in prepared.stored_body), None)
    costs.add(STORED_BYTES, len(prepared.passage.text) if prepared.passage else 0, None)
    return prepared


@contextmanager
def prompt_errors(param: str) -> Iterator[None]:
    """Reports a PromptError as the caller's mistake in this field."""
    try:
        yield
    except PromptError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else "invalid_value"
        raise ApiError(code, f"`{param}`: {error}", param) from None


def _resolve_params(request: GenerationRequest, answer: dict[str, Any] | None, card: ModelCard) -> SamplingParams:
    """The caller's values override the model's defaults, which override the protocol's.

    `answer` is as much of the request's schema as a grammar can hold.
    """
    values: dict[str, Any] = {"max_tokens": request.default_max_tokens, "schema": answer}
    values |= card.defaults | request.sampling
    if chat := request.chat:
        if request.is_verbatim:
            values["tools"] = chat.tools.for_template
        else:
            values |= {"is_reply": True} | params_for(chat.tools, chat.tool_choice, request.schema)
            if values.get("constraint") and values.get("tools"):
                raise invalid(request.schema_param, "can have only `json` or `json_object` while tools may be called")
        _require_continuable(chat, values["schema"] is not None or "constraint" in values)
    if request.schema and needs_check(request.schema):
        values["checked_schemas"] = values.get("checked_schemas", {}) | {ANSWER: request.schema}
    values["top_k"] = min(values.get("top_k", 0), 2**31 - 1)
    if values.get("seed", -1) == -1:
        values |= {"seed": secrets.randbits(62), "seed_step": 1}  # so a prompt that is repeated gets other samples
    params = SamplingParams(**values)

    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise invalid("min_tokens", f"is {params.min_tokens}, and the output may have only {params.max_tokens} tokens")
    return params


def _for_infilling(
    request: GenerationRequest, params: SamplingParams, model: ServedModel
) -> tuple[GenerationRequest, SamplingParams]:
    """Puts the suffix into each prompt, and makes the output end with the middle."""
    if not (infilling := model.encoder.infilling):
        message = f"`suffix` needs a model that can fill in the middle, and {model.name} has no tokens for that."
        raise ApiError("unsupported_feature", message, "suffix")
    if request.echo:
        raise invalid("suffix", "cannot be sent with `echo`")
    if len(request.suffix) * len(request.prompts) > limits.BODY_BYTES:
        raise invalid("suffix", f"follows each prompt, and may have at most {limits.BODY_BYTES} characters in all")
    prompts: dict[str, str | list[int]] = {}
    for param, prompt in request.prompts.items():
        if not isinstance(prompt, str):
            raise invalid(param, "must be a text, and not token ids, when there is a `suffix`")
        prompts[param] = infilling.text(prompt, request.suffix)
    if "stop_token_ids" in model.card.features:
        params = replace(params, stop_token_ids=[*params.stop_token_ids, *infilling.ends.values()])
    else:
        params = replace(params, stop=[*params.stop, *infilling.ends])
    return replace(request, prompts=prompts), params


def _require_continuable(chat: Chat, is_constrained: bool) -> None:
    last = chat.messages[-1]
    if chat.ending == "continue" and last.get("tool_calls"):
        raise invalid(chat.param, "ends with a tool call, which cannot be continued. Send its result")
    if chat.ending == "continue" and isinstance(last["content"], list):
        raise invalid(chat.param, "ends with a turn that has an image, which cannot be continued")
    if chat.ending == "continue" and is_constrained and last["content"]:
        raise invalid(chat.param, "ends with a turn to continue, so the output cannot have a schema or a forced call")


def _with_thinking(
    params: SamplingParams, prompt: list[int], chat: Chat, encoder: PromptEncoder
) -> tuple[SamplingParams, list[int]]:
    """Settles whether the reply may think. One that a schema holds from its first token has no way to."""
    card = encoder.card
    if params.is_constrained and (format_of(card).answer_prefix or "thinking_before_schema" not in card.features):
        return params, prompt if chat.ending == "continue" else encoder.before_answer(prompt)
    if chat.ending != "continue":
        thinking = encoder.thinking_after(prompt)
        return replace(params, thinking=thinking) if thinking else params, prompt
    return replace(params, thinking="open" if encoder.is_thinking(chat.messages[-1]["content"]) else None), prompt


def _tokenize(
    request: GenerationRequest, shown: ChatImages, params: SamplingParams, encoder: PromptEncoder
) -> Iterator[tuple[list[int], list[PromptImage]]]:
    if chat := request.chat:
        caller = request.context.caller
        sender = ascii((caller.user.pk, caller.key and caller.key.pk, request.context.end_user, params.cache_salt))
        with prompt_errors(chat.param):
            yield encoder.encode(
                encoder.lay_out(shown.messages, chat.template_variables, params.tools, chat.ending), sender
            )
    for param, prompt in request.prompts.items():
        with prompt_errors(param):
            yield (encoder.text(prompt) if isinstance(prompt, str) else encoder.ids(prompt)), []


def _priority(request: AnyRequest) -> int:
    caller = request.context.caller
    if request.context.batch:
        return LINE_PRIORITY
    # With no key, only a login that could give a key the right has it. `can` is false for a browser token.
    lowest = caller.key.min_priority if caller.key else None if caller.can("change_apikey") else 0
    if caller.team and (team_lowest := caller.team.min_priority) is not None:
        lowest = team_lowest if lowest is None else max(lowest, team_lowest)
    if request.priority is None:
        return max(0, lowest or 0)
    if lowest is not None and request.priority < lowest:
        rule = f"may be no lower than {lowest} for this caller, and is {request.priority}"
        raise invalid("priority", f"{rule}. An operator can allow it, by lowering a key's `min_priority`")
    return request.priority
