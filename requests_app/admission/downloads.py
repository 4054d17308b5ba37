"""Downloads what a call's URLs name, as data URLs, within bounds that they share."""

import asyncio
import base64
import mimetypes
from collections.abc import Mapping

import aiohttp

from requests_app.admission.costs import FETCHED_BYTES
from requests_app.admission.images import KINDS
from requests_app.core import addresses, limits, outbound
from requests_app.core.errors import ApiError, quoted

AT_ONCE = 8  # connections of one call
REDIRECTS = 5
_BLOCK_BYTES = 3 * 2**16  # Blocks whose size is a multiple of three can be encoded one at a time.
_TYPES = {"image_url": "image/", "file": "", "input_audio": "audio/", "audio_url": "audio/", "video_url": "video/"}
# Object stores often serve a file without its type.
_STARTS = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF": "application/pdf",
}


async def download(wanted: Mapping[str, tuple[str, str]]) -> dict[str, str]:
    """`wanted` has the kind and the name of each URL's part. The first failure ends the others."""
    async with outbound.new_session(addresses.IMAGES, None, {"Accept-Encoding": "identity"}) as session:
        downloads = _Downloads(session)
        try:
            async with asyncio.TaskGroup() as group:
                tasks = {url: group.create_task(downloads.one(url, *each)) for url, each in wanted.items()}
        except* ApiError as errors:
            raise errors.exceptions[0] from None
    return {url: task.result() for url, task in tasks.items()}


class _Downloads:
    """The downloads of one call, which share its limits."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session, self._permits = session, asyncio.Semaphore(AT_ONCE)
        self._room = self._most = FETCHED_BYTES.most * 3 // 4
        self._deadline = asyncio.get_running_loop().time() + limits.FETCH_SECONDS

    async def one(self, url: str, kind: str, param: str) -> str:
        try:
            async with asyncio.timeout_at(self._deadline), self._permits:
                return await self._read(url, kind)
        except _UnusableError as error:
            cause = str(error)
        except TimeoutError:
            cause = f"A call's URLs must all arrive within {limits.FETCH_SECONDS} s"
        except aiohttp.ClientConnectorError as error:
            cause = outbound.cause_of(error)
        except aiohttp.TooManyRedirects:
            cause = f"It redirects more than {REDIRECTS} times"
        except (ValueError, aiohttp.RedirectClientError):
            cause = "It is not a valid http or https URL, or redirects to one that is not"
        except (aiohttp.ClientError, OSError) as error:
            cause = f"The call failed with {type(error).__name__}"
        raise ApiError("invalid_value", f"`{param}`: cannot fetch {quoted(url)}. {cause}.", param)

    async def _read(self, url: str, kind: str) -> str:
        if len(url) > limits.FETCHED_URL_LENGTH:
            raise _UnusableError(f"A URL may have at most {limits.FETCHED_URL_LENGTH} characters")
        async with self._session.get(url, max_redirects=REDIRECTS + 1) as reply:
            if reply.status != 200:
                raise _UnusableError(f"Its server answered {reply.status}")
            if reply.headers.get("Content-Encoding", "identity").lower() != "identity":
                raise _UnusableError("Its server compressed it, although it was asked not to")
            self._require_room(reply.content_length or 0)
            data = bytearray()
            async for block in reply.content.iter_any():
                self._require_room(len(block))
                self._room -= len(block)
                data += block
        media_type = _type_of(data, reply)
        if not (data and media_type.startswith(_TYPES[kind])):
            raise _UnusableError(f"It is {quoted(media_type) if data else 'empty'}, and not {KINDS[kind][0]}")
        encoded = [f"data:{media_type};base64,"]
        for start in range(0, len(data), _BLOCK_BYTES):
            encoded.append(base64.b64encode(data[start : start + _BLOCK_BYTES]).decode())
            await asyncio.sleep(0)
        return "".join(encoded)

    def _require_room(self, size: int) -> None:
        if size > self._room:
            raise _UnusableError(f"A call's URLs may have at most {self._most} bytes together")


class _UnusableError(Exception):
    pass


def _type_of(data: bytearray, reply: aiohttp.ClientResponse) -> str:
    if data.startswith(b"RIFF") and data.startswith(b"WEBP", 8):
        return "image/webp"
    if found := next((kind for start, kind in _STARTS.items() if data.startswith(start)), None):
        return found
    if not reply.content_type.endswith("/octet-stream"):
        return reply.content_type.partition(",")[0]
    return mimetypes.guess_type(reply.url.path)[0] or reply.content_type
