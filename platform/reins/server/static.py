"""Static files. ServeStatic finds them, and answers conditional and range requests."""

import warnings
from collections.abc import AsyncIterator
from functools import cache
from typing import IO, Any
from urllib.parse import urlsplit

from django.conf import settings
from django.http import Http404, HttpResponseBase, StreamingHttpResponse
from servestatic.middleware import ServeStaticMiddleware  # type: ignore[import-untyped]

CHUNK_BYTES = 2**16


def static_path() -> str:
    """Where the files are served, after a proxy has stripped the prefix."""
    return urlsplit(settings.STATIC_URL).path.removeprefix(settings.REINS_PATH_PREFIX)


async def serve(request: Any) -> HttpResponseBase:
    """ServeStatic's own asynchronous reply would keep a thread for as long as the download takes."""
    if not (found := files().get(request.path_info)):
        raise Http404
    reply = found.get_response(request.method, request.META)
    file = reply.file and request.scope["cleanup"].enter_context(reply.file)
    response = StreamingHttpResponse(read_chunks(file), status=reply.status)
    del response["Content-Type"]
    for name, value in reply.headers:
        if value is not None:
            response[name] = value
    return response


@cache
def files() -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):  # it would ask to be an installed app, and then a middleware
        return ServeStaticMiddleware(serve).files


async def read_chunks(file: IO[bytes] | None) -> AsyncIterator[bytes]:
    """The files are small or were just written, so reading them does not wait for a disk."""
    while file and (chunk := file.read(CHUNK_BYTES)):
        yield chunk
