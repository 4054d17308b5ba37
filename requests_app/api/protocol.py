"""A Protocol translates one wire format, to a request and from its output."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest

from requests_app.admission.calls import Call
from requests_app.admission.idempotency import Retry
from requests_app.admission.requests import AnyRequest, RequestContext
from requests_app.api.decoding import one_call
from requests_app.auth.callers import no_credentials
from requests_app.core.errors import ApiError
from requests_app.models import Request
from requests_app.streaming.broker import ChoiceUpdate, FinalState, Subscription

Json = dict[str, Any]


class Protocol(ABC):
    """One call in one wire format. An instance parses the call's body, and then encodes its request's output.

    It only translates. Admitting, streaming and aborting are the same for every format.
    """

    endpoint: str | None = None  # None if the body decides
    repeated_size = 0  # of what a reply repeats from the body, in the units of `size_of`
    repeats_output = False  # whether `finish` writes the whole output again
    repeats_prompts = False  # whether a stream calls `read_prompts` before it begins
    streams = False  # whether the body asked for events, and not for one reply
    stream_type = "text/event-stream; charset=utf-8"
    filler = b": waiting\n\n"  # keeps a stream open while it is not known which model will answer
    id_headers: tuple[str, ...] = ("X-Request-Id",)  # the reply's headers that have the request's id
    # While more plain text for the first choice would make a frame that differs only in that text, as a JSON string:
    # the parts of the frame before and after it. `encode` is then not called for such text.
    around_text: tuple[bytes, bytes] | None = None
    placeholder: str | None = None  # Frames that have this in them are completed by the view.

    @staticmethod
    def read_credentials(http: HttpRequest) -> str | None:
        """The secret of the API key or browser token that the call presents, if it presents one."""
        if not (header := http.META.get("HTTP_AUTHORIZATION")):
            return http.META.get("HTTP_X_API_KEY", "").strip() or None
        scheme, _, secret = header.strip().partition(" ")
        if scheme.lower() != "bearer" or not secret:
            raise no_credentials()
        return secret.strip()

    @staticmethod
    def encode_error(error: Json) -> Json:
        """The reply's body for an error, which is given as `ApiError.to_json` returns it."""
        return {"error": error}

    def read_call(self, context: RequestContext, read_body: Callable[[], Any], idempotency_key: str = "") -> Call:
        """A call that cannot be read carries its error, so that admission records the refusal like any other."""
        call = Call(self.identify(context, None))
        try:
            with one_call():
                call.context = self.identify(context, read_body())
                if idempotency_key:
                    call.retry = Retry.of(idempotency_key, self.endpoint, call.context.body)
                self.add_requests(call, context)
        except ApiError as error:
            call.error = error.detached()
        return call

    def add_requests(self, call: Call, context: RequestContext) -> None:
        """A protocol whose body can hold several requests overrides this, and identifies each from `context`."""
        call.add(self.parse(call.context))

    @abstractmethod
    def identify(self, context: RequestContext, body: Any) -> RequestContext:
        """Add the body, a new id and the names that the body gives. It must not raise, whatever the body is."""

    @abstractmethod
    def parse(self, context: RequestContext) -> AnyRequest:
        """Validate and translate `context.body`."""

    def error_in(self, final: FinalState) -> Json | None:
        """The error that the reply reports beside its output, if any."""
        return final.error

    def read_prompts(self, request: Request) -> None:
        """Reads from the database what the stream needs of the prompts."""
        raise NotImplementedError

    # A stream is made of the frames that these return: `begin`, then `encode` for each batch of updates, then `finish`.

    def begin(self, request: Request) -> list[str]:
        return []

    def encode(self, subscription: Subscription, updates: list[ChoiceUpdate]) -> list[str]:
        return []

    def keep_alive(self) -> list[str]:
        """What to send when a stream has been silent for long."""
        return []

    def finish(self, subscription: Subscription) -> list[str]:
        return []

    async def reply(self, request: Request, subscription: Subscription) -> Json:
        """The body of a reply that is not streamed. Its `choices` or `logprobs` may be a `replies.Builder`."""
        raise NotImplementedError
