"""vLLM's /inference/v1/generate: token ids in, and token ids out."""

from types import SimpleNamespace
from typing import Any

from pydantic import Field

from inference.interface.output import BY_ID, Logprob
from requests_app.admission.requests import GenerationRequest, RequestContext
from requests_app.api.base import GenerationView
from requests_app.api.openai.bodies import ChoicesBody, OpenAIBody, ReplyOptions, TopLogprobs
from requests_app.api.openai.choices import ChoicesProtocol
from requests_app.api.protocol import Json
from requests_app.api.schemas import EVENTS, named, operation
from requests_app.api.validation import INT32, Body, ShortText
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid
from requests_app.lifecycle.outputs import OutputDelta
from requests_app.models import Request

_NESTED = "sampling_params"


class _Scoring(Body):
    """The part of `sampling_params` that shapes a reply."""

    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None


class SamplingBody(_Scoring, ChoicesBody):
    pass


class TokensOptions(ReplyOptions):
    sampling_params: dict[str, Any] = Field({}, description="The sampling fields of /v1/completions.")


class TokensBody(TokensOptions, OpenAIBody):
    harmless = OpenAIBody.harmless | {"features": [], "kv_transfer_params": [{}], "prompt_embeds": []}

    token_ids: list[int] = Field(fail_fast=True)
    model: ShortText = ""
    request_id: ShortText = ""
    user: ShortText = ""
    store: bool = True
    timeout: float | None = Field(None, ge=0.001, le=limits.TIMEOUT_SECONDS)
    priority: int | None = Field(None, ge=-INT32, le=INT32)
    cache_salt: ShortText = ""

    @classmethod
    def read(cls, body: Any) -> "TokensBody":
        for name in sorted(SamplingBody.fields().keys() - cls.fields().keys()) if isinstance(body, dict) else ():
            if body.get(name) is not None:
                raise invalid(name, f"belongs in `{_NESTED}`")
        return super().read(body)

    def translate(self, context: RequestContext) -> GenerationRequest:
        fields = self.sampling_params | {"return_tokens_as_token_ids": True}
        fields |= {name: getattr(self, name) or fields.get(name) for name in ("cache_salt", "timeout")}
        fields |= {"priority": self.priority}
        try:
            sampling = SamplingBody.read(fields)
            request = sampling.completed(context, sampling.logprobs, prompts={"token_ids": self.token_ids})
        except ApiError as error:
            raise _nested(error) from None
        request.sampling["return_token_ids"] = True
        return request


class TokensProtocol(ChoicesProtocol):
    endpoint, id_prefix = Request.Endpoint.TOKENS, "tokens-"
    body_model = TokensBody
    reply_object = chunk_object = "token_completion"

    def _options_of(self, body: Any) -> Any:
        options = TokensOptions.read(body)
        try:
            scoring = _Scoring.read(options.sampling_params)
        except ApiError as error:
            raise _nested(error) from None
        return SimpleNamespace(**vars(options) | vars(scoring) | {"return_token_ids": True})

    def _read_options(self, body: Any) -> None:
        super()._read_options(body)
        self.repeats_prompts = TokensOptions.read(body).return_token_ids

    def _adopt(self, request: Request) -> None:
        super()._adopt(request)
        self._set_head(self._head | {"request_id": request.label or request.public_id})

    def _whole(self, index: int, output: OutputDelta, finish_reason: str | None) -> Json:
        return self._choice(index, output, finish_reason)

    def _logprobs(self, index: int, output: OutputDelta) -> Json:
        return {"content": list(map(_entry, output.logprobs))}


def _entry(logprob: Logprob) -> Json:
    """The sampled token comes first among the alternatives. Its rank is known only if it is one of the likeliest."""
    token, own, top = logprob
    by_token = {token: _token(token, own, None)}
    by_token |= {each: _token(each, value, rank) for rank, (each, value) in enumerate(top, 1)}
    return by_token[token] | {"top_logprobs": list(by_token.values())}


def _token(token: str, logprob: float | None, rank: int | None) -> Json:
    """vLLM gave `token` before version 0.32, and gives `token_id` since then."""
    digits = token.removeprefix(BY_ID)
    return {"token": token, "token_id": int(digits) if digits.isdecimal() else None, "logprob": logprob, "rank": rank}


def _nested(error: ApiError) -> ApiError:
    param = f"{_NESTED}.{error.param}"
    return ApiError(error.code, error.message.replace(f"`{error.param}`", f"`{param}`", 1), param)


@operation(
    "generate_tokens",
    "Continue token ids",
    named("TokenCompletion"),
    TokensBody,
    {"token_ids": [1, 2, 3], _NESTED: {"max_tokens": 8, "logprobs": 0}},
    streams=EVENTS,
    admits=True,
)
class TokensView(GenerationView):
    protocol = TokensProtocol
