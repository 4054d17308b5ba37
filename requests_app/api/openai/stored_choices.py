"""A reply with `choices` that is too large to gather in memory, and is built from the stored output as it is sent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from requests_app.api import opaque, replies
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import outputs
from requests_app.lifecycle.outputs import OutputDelta, Piece, StoredChoice
from requests_app.models.fields import compact_json

Json = dict[str, Any]

GATHERED_WEIGHT = 5000  # the most output that a reply keeps while its request runs, and encodes on the event loop


def weight(pieces: list[Piece]) -> int:
    """About how many small objects the pieces become in a reply."""
    logprobs = (entry for _, marks in pieces if marks for entry in marks.get("logprobs", ()))
    return sum(1 + len(text) // 100 for text, _ in pieces) + sum(1 + len(top) for _, _, top in logprobs)


@dataclass
class StoredChoices:
    """The `choices` of an ended request, in the shapes that a protocol's two functions give.

    The list is followed by the fields that a chat upstream put beside it.
    """

    request: int
    whole: Callable[[int, OutputDelta, str | None], Json]
    logprobs: Callable[[int, OutputDelta], Json]

    def __call__(self, meter: Meter) -> Iterator[str]:
        choices = outputs.stored_choices([self.request])[self.request]
        meter.count(outputs.ROW_BYTES * len(choices))
        beside: Json = {}
        yield from replies.joined(self._choice(choice, beside, meter) for choice in choices)
        if beside:
            yield f",{compact_json(beside)[1:-1]}"

    def _choice(self, choice: StoredChoice, beside: Json, meter: Meter) -> Iterator[str]:
        output, has_logprobs = outputs.without_logprobs(outputs.each_piece(choice, True, meter))
        beside |= opaque.of_reply(output.extras)
        fields = self.whole(choice.number, output, choice.finish_reason)
        if not (has_logprobs and fields["logprobs"]):
            yield compact_json(fields)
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
        yield f",{compact_json(others).removeprefix('{')}}}"
