from daphne.http_protocol import WebRequest


class BreakingRequest(WebRequest):
    """Breaks the connection of a reply that fails part of the way. Daphne would leave its client waiting for ever."""

    def handle_exception(self, exception: Exception) -> None:
        if not self._response_started:
            super().handle_exception(exception)
        elif self.channel and not self.finished:
            self.channel.transport.abortConnection()
