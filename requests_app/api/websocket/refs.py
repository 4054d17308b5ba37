import json
from collections import Counter, OrderedDict
from typing import Any

REMEMBERED = 1024


class Refs:
    """The names that a client gave its requests on one socket. A ref is any JSON value, and need not be unique."""

    def __init__(self) -> None:
        self._waiting: Counter[str] = Counter()
        self._live: dict[str, set[str]] = {}
        # Ended refs are remembered, because an abort often crosses a `done` frame, and that is no error.
        self._ended: OrderedDict[str, None] = OrderedDict()

    def arrived(self, ref: Any) -> None:
        self._waiting[_key(ref)] += 1

    def answered(self, ref: Any, public_id: str | None) -> None:
        """The frame was accepted under this id, or refused if the id is None."""
        key = _key(ref)
        self._waiting[key] -= 1
        if not self._waiting[key]:
            del self._waiting[key]
        if public_id is None:
            self._remember(key)
        else:
            self._live.setdefault(key, set()).add(public_id)

    def ended(self, ref: Any, public_id: str) -> None:
        key = _key(ref)
        self._live[key].discard(public_id)
        if not self._live[key]:
            del self._live[key]
        self._remember(key)

    def is_waiting(self, ref: Any) -> bool:
        return _key(ref) in self._waiting

    def live_ids(self, ref: Any) -> list[str] | None:
        """The ids of the live requests that have this ref, or None if the ref is unknown."""
        key = _key(ref)
        return list(self._live.get(key, ())) if key in self._live or key in self._ended else None

    def _remember(self, key: str) -> None:
        self._ended[key] = None
        self._ended.move_to_end(key)
        if len(self._ended) > REMEMBERED:
            self._ended.popitem(last=False)


def _key(ref: Any) -> str:
    return json.dumps(ref, sort_keys=True)
