"""OpenAI's protocols that answer with `choices`: /v1/chat/completions and /v1/completions."""

import secrets
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from requests_app.admission.requests import GenerationRequest, RequestContext
from requests_app.api import opaque, replies
from requests_app.api.base import GenerationView
from requests_app.api.openai import shapes
from requests_app.api.openai.bodies import ChatBody, ChatOptions, CompletionBody, CompletionOptions, ReplyOptions
from requests_app.api.openai.stored_choices import GATHERED_WEIGHT, StoredChoices, read_prompts, weight
from requests_app.api.protocol import Json, Protocol
from requests_app.api.schemas import EVENTS, HELLO, named, operation
from requests_app.core import json_text
from requests_app.core.errors import ApiError, invalid
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import versions
from requests_app.lifecycle.outputs import OutputDelta, Piece
from requests_app.models import Request
from requests_app.models.fields import compact_json
from requests_app.models.processes import system_fingerprint
from requests_app.streaming.broker import ChoiceUpdate, FinalState, Subscription, final_state

_ANY_TEXT = "\0"
_USUAL_ENDS = (None, "stop", "length", "abort")
# Most chunks have one of a few choices, but for its text. Each is kept as JSON, split where the text belongs.
_usual_choices: dict[tuple[Any, ...], list[str]] = {}


class OpenAIProtocol(Protocol):
    endpoint: str
    id_prefix: str

    def identify(self, context: RequestContext, body: Any) -> RequestContext:
        return context.with_body(body, self.id_prefix + secrets.token_hex(12), self.endpoint)


class ChoicesProtocol(OpenAIProtocol):
    options_model: type[ReplyOptions]
    body_model: Any  # It has `read` and `translate`.
    prompt_place: Literal["choice", "reply"] = "reply"  # which of the two has a prompt's token ids and logprobs
    reply_object: str
    chunk_object: str
    _head: Json  # what every object of the reply repeats
    _chunk_start: str  # of each event, up to its choice. It is empty until it is needed

    def parse(self, context: RequestContext) -> GenerationRequest:
        self._read_options(context.body)
        return self.body_model.read(context.body).translate(context)

    def stored_reply(self, request: Request, body: Json, meter: Meter) -> Iterator[str]:
        """The reply to a completed request, built from its record alone."""
        self._read_options(body)
        self._adopt(request)
        yield replies.opening(
            self._head | {"object": self.reply_object, "usage": shapes.usage(final_state(request, []))}, "choices"
        )
        yield from self._stored_choices(request)(meter)
        yield "}"

    def error_in(self, final: FinalState) -> Json | None:
        """A trainer finds an abort in `finish_reason`, and would throw away a reply that has an error."""
        is_whole = not final.error or final.error["code"] != "texts_blanked"
        return None if self._has_token_ids and final.abort_reason and is_whole else final.error

    def read_prompts(self, request: Request) -> None:
        with suppress(ApiError):  # The stream itself says that the texts are gone.
            prompts = read_prompts(request.pk, Meter())
            count = request.choice_count if self.prompt_place == "choice" else 1
            self._unsent_prompts = {index: prompts[index * len(prompts) // count] for index in range(count)}

    def _options_of(self, body: Any) -> Any:
        return self.options_model.read(body)

    def _read_options(self, body: Any) -> None:
        options = self._options_of(body)
        if options.stream and options.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "cannot be streamed. Leave out `stream`")
        self.streams = options.stream
        self._include_usage = bool(options.stream_options.get("include_usage"))
        self._has_logprobs = options.logprobs is not None and options.logprobs is not False
        self._has_token_ids = self.repeats_prompts = options.return_token_ids
        self._has_prompt_logprobs = options.prompt_logprobs is not None
        self._unsent_prompts = dict[int, str]()  # by choice, the JSON of the token ids that a stream is yet to send
        if self._has_token_ids:  # By choice: the starts of the versions, and how many tokens a stream has sent.
            self._starts, self._tokens = defaultdict[int, list[versions.Start]](list), Counter[int]()
        echoes_logprobs = self._has_logprobs and body.get("echo") is True
        self._extras: dict[int, list[Json]] = {}  # by choice, the opaque parts that a stream has not sent yet
        self._shape: tuple[Any, ...] = type(self), self._has_logprobs, self._has_token_ids  # of an ordinary choice
        self._echoed_weight = 1 + int(options.logprobs or 0) if echoes_logprobs else 0  # of each prompt token

    def begin(self, request: Request) -> list[str]:
        self._adopt(request)
        self._unfinished = set(range(request.choice_count))
        if request.choice_count == 1:
            return [self._chunk(each) for each in self._usual("opening", lambda: self._opening(0))]
        return [
            self._chunk(compact_json(each)) for index in range(request.choice_count) for each in self._opening(index)
        ]

    def encode(self, subscription: Subscription, updates: list[ChoiceUpdate]) -> list[str]:
        self._note_weights(subscription)
        choices: list[str] = []
        for update in updates:
            if update.finish_reason:
                self._unfinished.discard(update.index)
            if update.finish_reason or update.has_output:
                choices += self._encoded_deltas(update)
        # An abort always reports its usage. It gets no chunk of its own, as this client may read `choices[0]`.
        final = subscription.final
        usage = final if final and final.abort_reason and not self._include_usage else None
        frames = [self._chunk(each) for each in choices[:-1]] + [self._chunk(each, usage) for each in choices[-1:]]
        if not (self.around_text or final or self._has_token_ids):
            before, _, after = self._chunk(self._plain_delta(_ANY_TEXT, None)).rpartition(compact_json(_ANY_TEXT))
            self.around_text = before.encode(), after.encode()
        return frames

    def keep_alive(self) -> list[str]:
        """It sends an empty delta, because some clients time out on a stream that has only comments."""
        choices = self._deltas(min(self._unfinished), OutputDelta(), None) if self._unfinished else []
        return [self._chunk(compact_json(each)) for each in choices]

    def finish(self, subscription: Subscription) -> list[str]:
        final = subscription.result()
        frames = [self._chunk("", final)] if self._include_usage else []
        if error := self.error_in(final):
            frames.append(f"data: {compact_json(self.encode_error(error))}\n\n")
        return [*frames, "data: [DONE]\n\n"]

    async def reply(self, request: Request, subscription: Subscription) -> Json:
        self._adopt(request)
        pieces: defaultdict[int, list[Piece]] = defaultdict(list)
        room = GATHERED_WEIGHT - 5 * request.choice_count - self._echoed_weight * request.prompt_tokens
        if self._has_token_ids or self._has_prompt_logprobs:  # Only the record has all that such a reply needs.
            room = -1
        if room < 0:
            subscription.skip_output()
        async for updates in subscription.updates():
            for update in updates:
                pieces[update.index] += update.pieces
                room -= weight(update.pieces)
            if room < 0:
                subscription.skip_output()
                pieces.clear()
        final = subscription.result()
        self._note_weights(subscription)
        choices: Any = self._stored_choices(request)
        if room >= 0 or (final.error and final.error["code"] == "texts_blanked"):
            choices = [self._whole(i, OutputDelta.of(pieces[i]), why) for i, why in enumerate(final.finish_reasons)]
        return self._object(self.reply_object, choices, **self._ending(final))

    def _stored_choices(self, request: Request) -> StoredChoices:
        of_prompts = self.repeats_prompts, self._has_prompt_logprobs, self.prompt_place
        return StoredChoices(request.pk, self._whole, self._logprobs, *of_prompts)

    def _ending(self, final: FinalState) -> Json:
        """A rollout's abort is no error, so this is what tells its cause."""
        cause = {"abort_reason": final.abort_reason} if self._has_token_ids and final.abort_reason else {}
        return {"usage": shapes.usage(final), **cause}

    @abstractmethod
    def _whole(self, index: int, output: OutputDelta, finish_reason: str | None) -> Json:
        """A choice of a reply that is not streamed."""

    @abstractmethod
    def _logprobs(self, index: int, output: OutputDelta) -> Json: ...

    def _opening(self, index: int) -> list[Json]:
        """The deltas that start a choice, before it has any text."""
        return []

    def _deltas(self, index: int, output: OutputDelta, finish_reason: str | None) -> list[Json]:
        return [self._delta(index, output, finish_reason)]

    def _delta(self, index: int, output: OutputDelta, finish_reason: str | None) -> Json:
        return self._whole(index, output, finish_reason)

    def _choice(self, index: int, output: OutputDelta, finish_reason: str | None, **content: Any) -> Json:
        logprobs = self._logprobs(index, output) if self._has_logprobs else None
        choice = {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}
        return choice | {"token_ids": output.token_ids} if self._has_token_ids else choice

    def _encoded_deltas(self, update: ChoiceUpdate) -> list[str]:
        texts = [text for text, marks in update.pieces if not marks]
        is_plain = len(texts) == len(update.pieces) and not (update.index or self._extras or self._has_token_ids)
        if is_plain and update.finish_reason in _USUAL_ENDS:
            return [self._plain_delta("".join(texts), update.finish_reason)]
        choices = self._deltas(update.index, output := OutputDelta.of(update.pieces), update.finish_reason)
        if self._has_token_ids:
            self._starts[update.index] += output.versions
            self._tokens[update.index] += len(output.token_ids)
            if update.finish_reason:
                choices[-1]["weight_versions"] = versions.as_spans(
                    self._starts[update.index], self._tokens[update.index]
                )
        # One chunk can have the logprobs of a whole echoed prompt.
        encoded = list(map(json_text.dumps if self._echoed_weight else compact_json, choices))
        if self.prompt_place == "choice" and (prompt := self._unsent_prompts.pop(update.index, None)):
            encoded[0] = f'{encoded[0][:-1]},"prompt_token_ids":{prompt}}}'
        return encoded

    def _plain_delta(self, text: str, finish_reason: str | None) -> str:
        marker = text and _ANY_TEXT
        parts = self._usual((marker, finish_reason), lambda: [self._delta(0, OutputDelta(marker), finish_reason)])
        return compact_json(text).join(parts) if text else parts[0]

    def _usual(self, kind: Any, make: Callable[[], list[Json]]) -> list[str]:
        """`make` gives at most one choice. It is called once in the life of the process."""
        if (parts := _usual_choices.get(key := (self._shape, kind))) is None:
            parts = [part for each in make() for part in compact_json(each).split(compact_json(_ANY_TEXT))]
            _usual_choices[key] = parts
        return parts

    def _chunk(self, choice: str, usage: FinalState | None = None) -> str:
        """The event with this choice, which is JSON already."""
        if not self._chunk_start:
            self._chunk_start = f"data: {replies.opening(self._head | {'object': self.chunk_object}, 'choices')}["
        start = f"{self._chunk_start}{choice}]"
        if self._unsent_prompts and self.prompt_place == "reply":
            start += f',"prompt_token_ids":{self._unsent_prompts.pop(0)}'
        if usage:
            return f"{start},{compact_json(self._ending(usage))[1:]}\n\n"
        return start + (',"usage":null}\n\n' if self._include_usage else "}\n\n")

    def _object(self, kind: str, choices: list[Json], **more: Any) -> Json:
        return {**self._head, "object": kind, "choices": choices, **more}

    def _adopt(self, request: Request) -> None:
        self._public_id, self._weights = request.public_id, request.weights
        head: Json = {"id": request.public_id, "created": int(request.created_at.timestamp()), "model": request.model}
        self._set_head(head | {"system_fingerprint": system_fingerprint(request.weights)})

    def _note_weights(self, subscription: Subscription) -> None:
        if subscription.weights not in (None, self._weights):
            self._weights = subscription.weights
            self._set_head(self._head | {"system_fingerprint": system_fingerprint(self._weights)})

    def _set_head(self, head: Json) -> None:
        self._head, self._chunk_start, self.around_text = head, "", None


class ChatProtocol(ChoicesProtocol):
    endpoint, id_prefix = Request.Endpoint.CHAT, "chatcmpl-"
    options_model, body_model = ChatOptions, ChatBody
    reply_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _read_options(self, body: Any) -> None:
        self._is_legacy = isinstance(body, dict) and bool(body.get("functions"))
        super()._read_options(body)

    def _choice(self, index: int, output: OutputDelta, finish_reason: str | None, **content: Any) -> Json:
        reason = "function_call" if self._is_legacy and finish_reason == "tool_calls" else finish_reason
        choice = super()._choice(index, output, reason, **content)
        if output.extras:
            self._set_head(opaque.of_reply(output.extras) | self._head)
            return opaque.of_choice(output.extras) | choice
        return choice

    def _whole(self, index: int, output: OutputDelta, finish_reason: str | None) -> Json:
        content = None if (output.calls or output.refusal) and not output.text else output.text
        message: Json = {"role": "assistant", "content": content, "refusal": None} | self._beside_content(index, output)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._choice(index, output, finish_reason, message=message)

    def _opening(self, index: int) -> list[Json]:
        return [
            self._choice(index, OutputDelta(), None, delta={"role": "assistant", "content": ""}) | {"logprobs": None}
        ]

    def _deltas(self, index: int, output: OutputDelta, finish_reason: str | None) -> list[Json]:
        """Each tool call gets its own chunk, and so does the finish after one. OpenAI's stream helpers rely on that.

        Opaque parts wait for the finish, and come whole, since clients cannot tell how to put them together.
        """
        if output.extras or self._extras:
            self._extras.setdefault(index, []).extend(output.extras)
            output = replace(output, extras=self._extras.pop(index) if finish_reason else [])
        if not output.calls:
            return [self._delta(index, output, finish_reason)]
        parts = [replace(output, calls=output.calls[:1]), *(OutputDelta(calls=[call]) for call in output.calls[1:])]
        deltas = [self._delta(index, part, None) for part in parts]
        return [*deltas, self._delta(index, OutputDelta(), finish_reason)] if finish_reason else deltas

    def _delta(self, index: int, output: OutputDelta, finish_reason: str | None) -> Json:
        others = self._beside_content(index, output)
        content = {"content": output.text} if output.text or not (finish_reason or others) else {}
        return self._choice(index, output, finish_reason, delta=content | others)

    def _beside_content(self, index: int, output: OutputDelta) -> Json:
        fields: Json = opaque.of_message(output.extras) if output.extras else {}
        if output.refusal:
            fields["refusal"] = output.refusal
        if output.reasoning:  # some clients read it under one name, and some under the other
            fields["reasoning"] = fields["reasoning_content"] = output.reasoning
        if output.calls and self._is_legacy:
            call = output.calls[0]
            fields["function_call"] = call.get("extra", {}) | {name: call[name] for name in ("name", "arguments")}
        elif output.calls:
            fields["tool_calls"] = shapes.tool_calls(output, self._public_id, index)
        return fields

    def _logprobs(self, index: int, output: OutputDelta) -> Json:
        return {"content": shapes.logprobs(output.logprobs), "refusal": None}


class CompletionProtocol(ChoicesProtocol):
    endpoint, id_prefix = Request.Endpoint.COMPLETIONS, "cmpl-"
    options_model, body_model = CompletionOptions, CompletionBody
    reply_object = chunk_object = "text_completion"
    prompt_place = "choice"

    def __init__(self) -> None:
        self._text_offsets: Counter[int] = Counter()  # by choice, the characters in the tokens that were sent so far

    def _whole(self, index: int, output: OutputDelta, finish_reason: str | None) -> Json:
        return self._choice(index, output, finish_reason, text=output.text)

    def _logprobs(self, index: int, output: OutputDelta) -> Json:
        offsets = []
        for token, _, _ in output.logprobs:
            offsets.append(self._text_offsets[index])
            # A token is given as its UTF-8 bytes, so this counts the bytes that start a character.
            self._text_offsets[index] += sum(not 0x80 <= ord(byte) < 0xC0 for byte in token)
        return {
            "tokens": [shapes.token_text(token) for token, _, _ in output.logprobs],
            "token_logprobs": [logprob for _, logprob, _ in output.logprobs],
            "top_logprobs": [
                None if logprob is None else {shapes.token_text(each): p for each, p in [*top, (token, logprob)]}
                for token, logprob, top in output.logprobs
            ],
            "text_offset": offsets,
        }


class ChatOrCompletionProtocol(Protocol):
    """Parses either body, by whether it has `messages` or a `prompt`. The websocket and /api/requests/ take both."""

    def identify(self, context: RequestContext, body: Any) -> RequestContext:
        return self._protocol_for(body).identify(context, body)

    def parse(self, context: RequestContext) -> GenerationRequest:
        if isinstance(body := context.body, dict):
            if body.get("messages") is not None and body.get("prompt") is not None:
                raise invalid("prompt", "cannot be sent with `messages`")
            if body.get("messages") is None and body.get("prompt") is None:
                raise ApiError("missing_field", "`messages` or `prompt` is required.", "messages")
        return self._protocol_for(body).parse(context)

    def _protocol_for(self, body: Any) -> ChoicesProtocol:
        is_completion = isinstance(body, dict) and body.get("prompt") is not None and body.get("messages") is None
        return CompletionProtocol() if is_completion else ChatProtocol()


@operation("chat", "Complete a chat", named("ChatCompletion"), ChatBody, HELLO, streams=EVENTS, admits=True)
class ChatView(GenerationView):
    protocol = ChatProtocol


@operation(
    "complete", "Complete a text", named("Completion"), CompletionBody, {"prompt": "Hi"}, streams=EVENTS, admits=True
)
class CompletionView(GenerationView):
    protocol = CompletionProtocol
