"""Stores, reads and removes the images of requests. A stored body has an image's address in place of its data."""

import re
from collections.abc import Collection, Generator, Sequence
from typing import NamedTuple

from django.db import connection
from django.db.models import Exists, OuterRef

from inference.interface.images import PromptImage
from inference.text.image_files import ImageFile
from requests_app.auth.callers import Caller
from requests_app.core import database
from requests_app.models import Body, Image, ImageUse, Request

PATH = "/api/images/"
ADDRESS = re.compile(rf"{PATH}([0-9a-f]{{64}})(\?from=.*)?", re.DOTALL)  # `from` is the URL that it was fetched from
FIELDS = ("url", "image_url", "images")  # of any API's body, that can have such an address

_LOCK = "reins images"
_PLACE = ("is_low_detail", "runs", "columns", "is_bidirectional")
_FACTS = ("digest", "media_type", "width", "height", "size")


class UsedImage(NamedTuple):
    file: ImageFile
    place: PromptImage | None = None


def store(new: Sequence[tuple[int, Sequence[UsedImage]]]) -> None:
    """Takes requests with their images. Call it once in the transaction that stores them, or it could deadlock."""
    if not new:
        return
    database.advisory_lock(_LOCK, is_shared=True)
    files = {file.digest: file for _, used in new for file, _ in used if file.data}
    for some in database.in_batches(sorted(files)):
        stored = set(Image.objects.filter(digest__in=some).values_list("digest", flat=True))
        rows = [Image(**vars(files[digest])) for digest in some if digest not in stored]
        Image.objects.bulk_create(rows, ignore_conflicts=True)
    ImageUse.objects.bulk_create(
        ImageUse(
            request_id=request, digest=file.digest, place=place and {name: getattr(place, name) for name in _PLACE}
        )
        for request, used in new
        for file, place in used
    )


def replace(request: int, used: Sequence[UsedImage]) -> None:
    """For a request that has been prepared again. An image that its new model does not get stays in its record."""
    ImageUse.objects.filter(request=request).update(place=None)
    store([(request, used)] if used else [])


def find(digests: Collection[str], caller: Caller) -> dict[str, ImageFile]:
    """Those of the images that the caller has sent before, without their data."""
    own = Request.objects.filter(caller.scope(), pk=OuterRef("request"))
    is_theirs = Exists(ImageUse.objects.filter(Exists(own), digest=OuterRef("digest")))
    rows = Image.objects.filter(is_theirs, digest__in=digests).values_list(*_FACTS) if digests else ()
    return {row[0]: ImageFile(*row) for row in rows}


def data_of(digest: str) -> bytes | None:
    data = Image.objects.filter(digest=digest).values_list("data", flat=True).first()
    return None if data is None else bytes(data)


def read(request: int) -> Generator[None, None, list[PromptImage] | None]:
    """Yields after each image, so that the caller can do other work. Returns None if one of them is gone."""
    uses = ImageUse.objects.filter(request=request, place__isnull=False).order_by("pk")
    found: list[PromptImage] = []
    data: dict[str, bytes] = {}
    for digest, place in list(uses.values_list("digest", "place")):
        if digest not in data:
            data[digest] = data_of(digest) or b""
            yield
        assert place is not None
        found.append(PromptImage(digest, **place | {"runs": list(map(tuple, place["runs"]))}, data=data[digest]))
    return found if found and all(data.values()) else None


def detach(requests: Collection[int]) -> None:
    """Takes these locked requests' images from them, and deletes those that no other request has."""
    _remove(dict(ImageUse.objects.filter(request__in=requests).values_list("pk", "digest")))


def detach_inherited(requests: Collection[int]) -> None:
    """Like `detach`, but each request keeps the images that its own body names."""
    uses = list(ImageUse.objects.filter(request__in=requests).values_list("pk", "request", "digest"))
    named = {request: _digests_in_body(request) for request in {request for _, request, _ in uses}}
    _remove({pk: digest for pk, request, digest in uses if digest not in named[request]})


def _digests_in_body(request: int) -> set[str]:
    with connection.cursor() as cursor:
        [text] = cursor.execute(f"SELECT input FROM {Body._meta.db_table} WHERE request_id = %s", [request]).fetchone()
    return set(re.findall(f'"{PATH}([0-9a-f]{{64}})', text or ""))


def _remove(uses: dict[int, str]) -> None:
    if not uses:
        return
    database.advisory_lock(_LOCK)
    for pks in database.in_batches(list(uses)):
        ImageUse.objects.filter(pk__in=pks).delete()
    for digests in database.in_batches(list(set(uses.values()))):
        Image.objects.filter(~Exists(ImageUse.objects.filter(digest=OuterRef("digest"))), digest__in=digests).delete()
