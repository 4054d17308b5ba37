"""Logging of outages. The settings import this module, so it must import nothing that needs them."""

import logging

log = logging.getLogger(__name__)


class Outage:
    """Logs one line when a service fails and one when it is back, however often it is tried in between."""

    def __init__(self, service: str) -> None:
        self._service = service
        self.is_on = False

    def begin(self, error: BaseException) -> None:
        if not self.is_on:
            self.is_on = True
            log.warning("%s cannot be used; trying again: %s", self._service, first_line(error))

    def end(self) -> None:
        if self.is_on:
            self.is_on = False
            log.info("%s is back", self._service)


def first_line(error: BaseException) -> str:
    """Only the first line of an error may be logged or shown, because PostgreSQL's later lines can quote a row."""
    return str(error).partition("\n")[0] or type(error).__name__
