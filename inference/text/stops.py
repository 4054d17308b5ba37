from bisect import bisect_left


class StopMatcher:
    """Finds the earliest stop string in a text that arrives in pieces. No part of one is ever released."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = sorted(stops)
        self._first_characters = {stop[:1] for stop in stops}
        self._held = ""  # it may be the start of a stop string
        self._hidden: set[int] = set()  # the places in it that belong to special tokens

    @property
    def held(self) -> str:
        return self._shown(self._held)

    def ignores(self, new: str) -> bool:
        """Whether pushing the text, in any pieces, would release each at once and change nothing."""
        return not self._held and not any(map(new.__contains__, self._first_characters))

    def push(self, new: str, is_last: bool, special: str = "") -> tuple[str, str | None]:
        """Returns the text that is safe to send, and the stop string that ends it, if one does.

        `special` is a special token that follows the new text. A stop string can name it, but it is never sent.
        """
        searched, text, self._held = len(self._held), self._held + new, ""
        if special and any(special in stop for stop in self._stops):
            self._hidden.update(range(len(text), len(text) + len(special)))
            text += special
        found = ((text.find(stop, max(0, searched + 1 - len(stop))), stop) for stop in self._stops)
        if matches := [(at, stop) for at, stop in found if at >= 0]:
            at, stop = min(matches)
            return self._shown(text[:at]), stop
        if not is_last:
            # A position that fails is released, so it is never tried again.
            self._held = next((text[at:] for at in range(len(text)) if self._starts_a_stop(text[at:])), "")
        end = len(text) - len(self._held)
        released, self._hidden = self._shown(text[:end]), {at - end for at in self._hidden if at >= end}
        return released, None

    def _shown(self, text: str) -> str:
        return "".join(each for at, each in enumerate(text) if at not in self._hidden) if self._hidden else text

    def _starts_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
