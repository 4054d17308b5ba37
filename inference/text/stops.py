from bisect import bisect_left


class StopMatcher:
    """Finds the earliest stop string in a text that arrives in pieces. No part of one is ever released."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = sorted(stops)
        self.held = ""  # it may be the start of a stop string

    def push(self, new: str, is_last: bool) -> tuple[str, str | None]:
        """Returns the text that is safe to send, and the stop string that ends it, if one does."""
        searched, text, self.held = len(self.held), self.held + new, ""
        found = ((text.find(stop, max(0, searched + 1 - len(stop))), stop) for stop in self._stops)
        if matches := [(at, stop) for at, stop in found if at >= 0]:
            at, stop = min(matches)
            return text[:at], stop
        if not is_last:
            # A position that fails is released, so it is never tried again.
            self.held = next((text[at:] for at in range(len(text)) if self._starts_a_stop(text[at:])), "")
        return text[: len(text) - len(self.held)], None

    def _starts_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
