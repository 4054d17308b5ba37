"""POST /v1/chat/completions and /v1/completions."""

from typing import Any

from django.http import HttpRequest, HttpResponseBase
from rest_framework.exceptions import MethodNotAllowed

from requests_app import threads
from requests_app.admission import drafts, refusals
from requests_app.admission.door import Door
from requests_app.api import replies
from requests_app.api.base import ApiView
from requests_app.api.formats import ChatFormat, CompletionFormat, Format
from requests_app.changes import Draft
from requests_app.following.tether import Tether
from requests_app.models import Request


class GenerationView(ApiView):
    endpoint: str
    format: type[Format]

    async def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """DRF's dispatch, made asynchronous, so that a disconnect cancels it."""
        self.request = self.initialize_request(request)
        self.headers = self.default_response_headers
        try:
            response: Any = await self.post(request)
        except Exception as error:
            response = self.handle_exception(error)
        return self.finalize_response(self.request, response)

    async def post(self, request: Any) -> HttpResponseBase:
        draft = await threads.admission.run(self._screen)
        tether: Tether = request.scope["tether"]
        follower = await tether.start(draft, self.caller)
        if draft.transport == Request.Transport.SSE:
            return replies.streamed_reply(follower, self.format(draft), draft.include_usage)
        return await replies.plain_reply(follower, self.format(draft))

    def _screen(self) -> Draft:
        self.initial(self.request)
        if self.request.method != "POST":
            raise MethodNotAllowed(str(self.request.method))
        door = Door(self.caller, endpoint=self.endpoint, label=self.header_label())
        return refusals.screen(door, self.read_body, drafts.draft)


class ChatView(GenerationView):
    endpoint = Request.Endpoint.CHAT
    format = ChatFormat


class CompletionView(GenerationView):
    endpoint = Request.Endpoint.COMPLETIONS
    format = CompletionFormat
