"""The earlier responses or the conversation that a body names. A few bytes can name a lot, so that is bounded."""

from collections.abc import Collection, Container
from dataclasses import dataclass, field
from typing import Any

from requests_app.api.openai.responses import items
from requests_app.api.openai.responses.builder import find_stored, stored_output
from requests_app.api.openai.responses.history import History, find_conversation
from requests_app.api.openai.responses.items import Item
from requests_app.api.openai.responses.transcripts import StoredTranscript, Transcript
from requests_app.auth.callers import Caller
from requests_app.core import database, json_text, limits
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.models import Request


@dataclass(frozen=True)
class Past:
    """What comes before a response's input: the messages of `start`, and then `items`."""

    start: Transcript = field(default_factory=Transcript)
    items: list[Item] = field(default_factory=list)
    stored: Transcript | None = None  # of the response before it, whose passages it may share
    ids: Collection[str] = ()  # of items that it is known to have
    history: str | None = None


class EarlierResponses:
    """Reads the responses that a call refers to. They must be the caller's own, even for an operator."""

    def __init__(self, caller: Caller, is_stored: bool = True, held: Container[str] = ()) -> None:
        """`is_stored` is whether what takes their texts will keep them. `held` is as in `RequestContext`."""
        self._caller, self._is_stored, self._held = caller, is_stored, held
        self._outputs: dict[str, dict[str, Item]] = {}  # by the response's id, and then the item's
        self._size = 0
        self.sources: dict[str, int] = {}  # the primary key of each response whose items were named, by its id

    def continued(self, public_id: str, param: str) -> Past:
        with database.read_snapshot():
            request = self._find(public_id, param)
            stored, output = StoredTranscript(request.pk), self._read_output(request, param)
        if stored.is_erased:
            message = f"{public_id} was given texts that have been erased, so it cannot be continued."
            raise ApiError("texts_blanked", message, param)
        self._add(stored.size, param)
        transcript = stored.parse()
        return Past(transcript, output, transcript, {item["id"] for item in output})

    def conversation(self, public_id: str, param: str, ids: Collection[str]) -> Past:
        """`ids` are those to look for in it. While nothing has been removed, only the last turn's items are read."""
        with database.read_snapshot():
            history = History(find_conversation(self._caller, public_id, param), lambda size: self._add(size, param))
            history.require_room(param)
            found, last, transcript = history.among(ids), history.last_turn(), Transcript()
            if last:
                transcript = (stored := StoredTranscript(last.pk)).parse()
                # While the digest holds, the last turn's passages stand for every earlier item, so no record is read.
                if transcript.history and transcript.history == history.digest(last):
                    self._add(stored.size, param)
                    return Past(transcript, list(history.since_input(last)), transcript, found, history.digest())
            return Past(Transcript(), list(history.items()), transcript, found, history.digest())

    def item(self, item_id: Any, param: str) -> Item:
        source = items.response_of(item_id)
        if source and source not in self._outputs:
            if len(self._outputs) == limits.REFERRED_RESPONSES:
                raise invalid("input", f"may refer to the items of at most {limits.REFERRED_RESPONSES} responses")
            with database.read_snapshot():
                output = self._read_output(request := self._find(source, param), param)
            self.sources[source] = request.pk
            self._outputs[source] = {item["id"]: item for item in output}
        if not source or not (item := self._outputs[source].get(item_id)):
            raise ApiError("not_found", f"There is no item {quoted(item_id)}.", param)
        self._add(len(json_text.dumps(item)), param)
        return item

    def _find(self, public_id: str, param: str) -> Request:
        request = find_stored(self._caller.own(), self._caller, public_id, param, public_id in self._held)
        if request.is_live:
            raise invalid(param, f"names {public_id}, which has not ended yet")
        if request.blank_after is not None and self._is_stored:
            rule = "so only a response that has `store: false` too, and no conversation, may take its texts"
            raise invalid(param, f"names {public_id}, which has `store: false`, {rule}")
        return request

    def _read_output(self, request: Request, param: str) -> list[Item]:
        self._add(4 * request.pieces, param)  # a token has about four characters
        return stored_output(request)

    def _add(self, size: int, param: str) -> None:
        self._size += size
        if self._size > limits.BODY_BYTES:
            raise invalid(param, f"brings what the call takes from earlier responses past {limits.BODY_BYTES} bytes")
