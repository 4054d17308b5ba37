"""A reply with `choices` that may be too large to gather in memory, and is built from the record as it is sent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from requests_app.api import opaque, replies
from requests_app.api.openai import shapes
from requests_app.core.errors import ApiError
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import bodies, outputs, versions
from requests_app.lifecycle.outputs import OutputDelta, Piece, StoredChoice
from requests_app.models.fields import compact_json

Json = dict[str, Any]

GATHERED_WEIGHT = 5000  # the most output that a reply keeps while its request runs, and encodes on the event loop


def weight(pieces: list[Piece]) -> int:
    """About how many small objects the pieces become in a reply."""
    logprobs = (entry for _, marks in pieces if marks for entry in marks.get("logprobs", ()))
    return sum(1 + len(text) // 100 for text, _ in pieces) + sum(1 + len(top) for _, _, top in logprobs)


def read_prompts(request: int, meter: Meter) -> list[str]:
    """Each prompt's token ids, as JSON."""
    _, stored = bodies.stored_body(request)
    meter.count(len(stored or ""))
    if not (prompts := bodies.prompt_texts(stored)):
        raise ApiError("texts_blanked", "The request's texts were removed while they were being read.")
    return prompts


def prompt_logprobs(choice: StoredChoice, meter: Meter) -> Iterator[str]:
    """Their JSON, from a prompt's first choice. They are null if it ended before it had a token."""
    parts = ([compact_json(shapes.prompt_logprobs(some))[1:-1]] for some in outputs.rankings_of(choice, meter))
    return replies.joined(parts) if choice.pieces else iter(["null"])


@dataclass
class StoredChoices:
    """The `choices` of an ended request, in the shapes that a protocol's two functions give.

    The list is followed by the fields that belong beside it: those of a lone prompt, or a chat upstream's.
    """

    request: int
    whole: Callable[[int, OutputDelta, str | None], Json]
    logprobs: Callable[[int, OutputDelta], Json]
    has_prompt_ids: bool = False
    has_prompt_logprobs: bool = False
    prompt_place: Literal["choice", "reply"] = "reply"  # which of the two has those fields

    def __call__(self, meter: Meter) -> Iterator[str]:
        choices = outputs.stored_choices([self.request])[self.request]
        meter.count(outputs.ROW_BYTES * len(choices))
        beside: Json = {}
        prompts = read_prompts(self.request, meter) if self.has_prompt_ids or self.has_prompt_logprobs else [""]

        def of_prompt(index: int) -> Iterator[str]:
            number = index // (n := len(choices) // len(prompts))
            if self.has_prompt_ids:
                yield from (',"prompt_token_ids":', prompts[number])
            if self.has_prompt_logprobs:
                yield ',"prompt_logprobs":'
                yield from prompt_logprobs(choices[number * n], meter)

        def encode(choice: StoredChoice) -> Iterator[str]:
            yield from self._open_choice(choice, beside, meter)
            yield from of_prompt(choice.number) if self.prompt_place == "choice" else ()
            yield "}"

        yield from replies.joined(map(encode, choices))
        yield from of_prompt(0) if self.prompt_place == "reply" else ()
        if beside:
            yield f",{compact_json(beside)[1:-1]}"

    def _open_choice(self, choice: StoredChoice, beside: Json, meter: Meter) -> Iterator[str]:
        """The choice's JSON, without its closing brace."""
        output, long_marks = outputs.without_logprobs(outputs.each_piece(choice, True, meter))
        beside |= opaque.of_reply(output.extras)
        fields = self.whole(choice.number, output, choice.finish_reason)
        if "token_ids" in fields:
            fields["weight_versions"] = versions.as_spans(output.versions, choice.completion_tokens)
        if not ("logprobs" in long_marks and fields["logprobs"]):
            yield compact_json(fields)[:-1]
            return
        # The list that has each token's alternatives is sent as it is read. Any others are short, and come after it.
        others = fields.pop("logprobs")
        del others[longest := "content" if "content" in others else "top_logprobs"]

        def gather(entries: list[Any]) -> list[str]:
            shape = self.logprobs(choice.number, OutputDelta(logprobs=entries))
            for name, so_far in others.items():
                if so_far is not None:
                    so_far += shape[name]
            return [compact_json(shape[longest])[1:-1]]

        yield replies.opening(fields, "logprobs") + replies.opening({}, longest)
        yield from replies.joined(map(gather, outputs.logprobs_in(outputs.each_piece(choice, False, meter))))
        yield f",{compact_json(others)[1:]}" if others else "}"
