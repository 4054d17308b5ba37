"""The earlier responses or the conversation that a body names. A few bytes can name a lot, so that is bounded."""

import math
from typing import Any

from requests_app.api.decoding import decode
from requests_app.api.openai.responses import items
from requests_app.api.openai.responses.builder import find_stored, stored_output, stored_texts
from requests_app.api.openai.responses.history import History, find_conversation
from requests_app.auth.callers import Caller
from requests_app.core import database, json_text, limits
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.models import Request


class EarlierResponses:
    """They must be the caller's own, even for an operator."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._outputs: dict[str, dict[str, items.Item]] = {}  # by the response's id, and then the item's
        self._size = 0

    def continued(self, public_id: str, param: str) -> tuple[list[dict[str, Any]], list[items.Item]]:
        """A response's conversation, and its output."""
        with database.read_snapshot():
            request = self._find(public_id, param)
            [text], output = stored_texts(request, "conversation"), self._read_output(request, param)
        self._add(len(text), param)
        return decode(text, depth=math.inf) or [], output

    def conversation(self, public_id: str, param: str) -> list[items.Item]:
        with database.read_snapshot():
            history = History(find_conversation(self._caller, public_id, param), lambda size: self._add(size, param))
            history.require_room(param)
            return list(history.items())

    def item(self, item_id: Any, param: str) -> items.Item:
        source = items.response_of(item_id)
        if source and source not in self._outputs:
            if len(self._outputs) == limits.REFERRED_RESPONSES:
                raise invalid("input", f"may refer to the items of at most {limits.REFERRED_RESPONSES} responses")
            with database.read_snapshot():
                output = self._read_output(self._find(source, param), param)
            self._outputs[source] = {item["id"]: item for item in output}
        if not source or not (item := self._outputs[source].get(item_id)):
            raise ApiError("not_found", f"There is no item {quoted(item_id)}.", param)
        self._add(len(json_text.dumps(item)), param)
        return item

    def _find(self, public_id: str, param: str) -> Request:
        request = find_stored(self._caller.own(), self._caller, public_id, param)
        if request.is_live:
            raise invalid(param, f"names {public_id}, which has not ended yet")
        return request

    def _read_output(self, request: Request, param: str) -> list[items.Item]:
        self._add(4 * request.pieces, param)  # a token has about four characters
        return stored_output(request)

    def _add(self, size: int, param: str) -> None:
        self._size += size
        if self._size > limits.BODY_BYTES:
            raise invalid(param, f"brings what the call takes from earlier responses past {limits.BODY_BYTES} bytes")
