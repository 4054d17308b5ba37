"""POST /v1/chat/completions and /v1/completions."""

from typing import Any

from django.http import HttpRequest, HttpResponseBase

from requests_app.admission import calls, drafts
from requests_app.api.base import ApiView
from requests_app.api.openai import replies
from requests_app.api.openai.formats import ChatFormat, CompletionFormat, Format
from requests_app.core import threads
from requests_app.models import Request
from requests_app.streaming.connection import ClientConnection
from requests_app.streaming.subscription import Subscription


class GenerationView(ApiView):
    endpoint: str
    format: type[Format]

    async def respond(self, request: HttpRequest, kwargs: dict[str, Any]) -> HttpResponseBase:
        """A call waits on the event loop, so it holds no thread, and a disconnect cancels it."""
        if request.method != "POST":
            return await super().respond(request, kwargs)
        self.request = self.initialize_request(request)
        try:
            return await self.post(request)
        except Exception as error:
            return self.handle_exception(error)

    async def post(self, request: Any) -> HttpResponseBase:
        call = await threads.admission.run(self._screen)
        tether: ClientConnection = request.scope["tether"]
        return await self.answer(call, *await tether.start(call))

    async def answer(self, call: calls.Call, row: Request, subscription: Subscription) -> HttpResponseBase:
        if row.transport == Request.Transport.SSE:
            include_usage = bool((call.body.get("stream_options") or {}).get("include_usage"))
            return replies.streamed_reply(subscription, self.format(row, call.body), include_usage)
        return await replies.plain_reply(subscription, self.format(row, call.body))

    def _screen(self) -> calls.Call:
        self.initial(self.request)
        return calls.screen(self.door(endpoint=self.endpoint), self.read_body, drafts.draft_one)


class ChatView(GenerationView):
    endpoint = Request.Endpoint.CHAT
    format = ChatFormat


class CompletionView(GenerationView):
    endpoint = Request.Endpoint.COMPLETIONS
    format = CompletionFormat
