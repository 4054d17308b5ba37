"""/api/images/DIGEST, the address that a record has in place of an image's data."""

from typing import Any

from django.http import HttpResponse

from requests_app.api.base import ApiView
from requests_app.api.schemas import operation
from requests_app.core.errors import ApiError
from requests_app.lifecycle import images
from requests_app.models import Image

_HEADERS = {
    "Cache-Control": "private, no-store",
    "Content-Security-Policy": "sandbox",
    "X-Content-Type-Options": "nosniff",
}


class ImageView(ApiView):
    @operation("read_image", "Download an image of a record", streams=("image/*",))
    def get(self, request: Any, public_id: str) -> HttpResponse:
        is_digest = images.ADDRESS.fullmatch(images.PATH + public_id)
        may_read = is_digest and (self.caller.can("view_text") or images.find([public_id], self.caller))
        if not (may_read and (image := Image.objects.filter(digest=public_id).first())):
            raise ApiError("not_found", "None of the requests whose texts you may read has this image.")
        return HttpResponse(bytes(image.data), image.media_type, headers=_HEADERS)
