"""Fetches the images and files that a call names by URL, so that no upstream is made to reach into its own network.

Preparing a request runs on a shared thread, so it only says which URLs it lacks. They are fetched on the event loop,
and the request is then prepared again.
"""

import asyncio
import base64
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from importlib import import_module
from typing import Any, NamedTuple

from inference.text.image_files import ImageFile
from requests_app.admission.costs import FETCHED_BYTES, FORWARDED_BYTES, CallCosts
from requests_app.admission.images import KINDS
from requests_app.auth.callers import Caller
from requests_app.core import limits
from requests_app.core.errors import ApiError, invalid
from requests_app.core.limiters import Limiter
from requests_app.core.sharing import owner
from requests_app.lifecycle import images
from requests_app.lifecycle.images import UsedImage

Fetched = Mapping[str, str]  # a data URL for each URL
EMPTY = "data:,"  # stands in for each, to try whether the call would be admitted

_calls = Limiter(4)  # that one user has fetching, each of which may hold as much as a body
# Gives up a permit that the current call holds and other users wait for, since a slow server could keep it for long.
shared_permit: ContextVar[Callable[[], None] | None] = ContextVar("shared_permit", default=None)


class Wanted(NamedTuple):
    kind: str  # of the part
    param: str


class Unfetched(ApiError):
    def __init__(self, wanted: dict[str, Wanted]) -> None:
        param = next(iter(wanted.values())).param
        super().__init__("unsupported_feature", f"`{param}` names a URL that has not been fetched.", param)
        self.wanted = wanted


def is_remote(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def stored_image(address: str, stored: Mapping[str, ImageFile], param: str) -> ImageFile:
    if file := stored.get(address.removeprefix(images.PATH)[:64]):
        return file
    raise invalid(param, "names an image that is not stored for you, or no longer. Send its data")


def put_inline(
    media: list[tuple[str, dict[str, Any], str]], fetched: Fetched, caller: Caller, costs: CallCosts, choices: int
) -> list[UsedImage]:
    """Replaces each URL in these parts, which are given as in `ForwardedMessages`, with its data.

    Returns the stored images among them, which an earlier turn has had.
    """
    wanted: dict[str, Wanted] = {}
    used = []
    for kind, source, param in media:
        if address := images.ADDRESS.fullmatch(url := source[field := KINDS[kind][1]]):
            used.append(UsedImage(file := stored_image(url, images.find([address[1]], caller), param)))
            data = f"data:{file.media_type};base64,{base64.b64encode(images.data_of(file.digest) or b'').decode()}"
        elif not is_remote(url):
            continue
        elif not (data := fetched.get(url, "")):
            wanted.setdefault(url, Wanted(kind, param))
            continue
        costs.add(FETCHED_BYTES, len(data), param)
        costs.add(FORWARDED_BYTES, choices * len(data), "n")
        source[field] = data.partition(",")[2] if kind == "input_audio" else data
    if wanted:
        raise Unfetched(wanted)
    return used


async def fetch(wanted: dict[str, Wanted]) -> Fetched:
    """Raises an ApiError that names the first part to fail."""
    if len(wanted) > limits.FETCHED_URLS:
        message = f"One call may name at most {limits.FETCHED_URLS} URLs to fetch, and this one has {len(wanted)}."
        raise ApiError("invalid_value", message, next(reversed(wanted.values())).param)
    if give_up_permit := shared_permit.get():
        give_up_permit()
    claim = await _calls.claim(owner.get()).wait()
    try:
        # aiohttp is slow to import, and most web processes never need it.
        downloads = await asyncio.to_thread(import_module, f"{__package__}.downloads")
        return await downloads.download(wanted)
    finally:
        claim.release()
