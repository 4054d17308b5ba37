"""/v1/files."""

from collections.abc import Iterator
from typing import Any

from django.db.models import QuerySet
from django.http import StreamingHttpResponse
from django.http.multipartparser import MultiPartParserError
from django.utils.http import content_disposition_header
from rest_framework.response import Response

from requests_app.api import replies
from requests_app.api.base import ApiView, body_size
from requests_app.api.batches import listing, uploads
from requests_app.api.batches.listing import timestamp
from requests_app.api.schemas import BOOLEAN, INTEGER, TEXT, literal, nullable, obj, operation
from requests_app.core import database, limits, threads
from requests_app.core.errors import ApiError, invalid, malformed, quoted
from requests_app.core.reply_memory import Meter
from requests_app.core.writer import writer
from requests_app.lifecycle import files
from requests_app.models import File
from requests_app.models.fields import printable
from requests_app.operations import batches

_FILE = obj(
    {"expires_at": nullable(INTEGER), "status_details": nullable(TEXT)},
    **dict.fromkeys(["id", "filename", "purpose", "status"], TEXT),
    object=literal("file"),
    bytes=INTEGER,
    created_at=INTEGER,
)
_FORM = obj({"expires_after[seconds]": INTEGER}, file=TEXT | {"format": "binary"}, purpose=literal("batch"))


class FilesView(ApiView):
    post_threads = threads.files

    @operation("list_files", "List files", listing.page_of(_FILE), query=listing.QUERY | {"purpose": TEXT})
    def get(self, request: Any) -> Response:
        visible, purpose = batches.visible_files(self.caller), request.query_params.get("purpose")
        if purpose:
            visible = visible.filter(purpose=purpose) if purpose.isprintable() else visible.none()
        return listing.page(visible, request.query_params, _describe, limits.PAGE_SIZE)

    @operation("upload_file", "Upload the lines of a batch", _FILE, _FORM, body_type="multipart/form-data")
    def post(self, request: Any) -> Response:
        self.caller.require_no_token()
        self.caller.require_generation()
        form, upload = _read_form(request._request)
        with upload:
            if upload.size > limits.FILE_BYTES:
                raise uploads.too_large()
            if form.get("purpose") != "batch":
                raise invalid("purpose", f"must be `batch`, not {quoted(form.get('purpose'))}")
            seconds = form.get("expires_after[seconds]")
            if seconds is not None and not (seconds.isdecimal() and len(seconds) < 10 and int(seconds)):
                raise invalid("expires_after[seconds]", f"must be a whole number from 1 up, not {quoted(seconds)}")
            stored = uploads.store(self.caller, upload.file, upload.name, upload.size, seconds and int(seconds))
        return Response(_describe(stored))


class FileView(ApiView):
    @operation("read_file", "Describe a file", _FILE)
    def get(self, request: Any, public_id: str) -> Response:
        return Response(_describe(find(batches.visible_files(self.caller), public_id)))

    @operation("delete_file", "Delete a file", obj(id=TEXT, object=literal("file"), deleted=BOOLEAN))
    def delete(self, request: Any, public_id: str) -> Response:
        file = find(batches.visible_files(self.caller), public_id)
        if not batches.may_delete_file(self.caller, file):
            self.caller.require("erase")
        writer.submit(batches.delete_file, file, self.caller.as_actor()).result()
        return Response({"id": file.public_id, "object": "file", "deleted": True})


class FileContentView(ApiView):
    takes_any_login = True  # Every user's pages of batches and files link to it.

    @operation("download_file", "Download a file", streams=("application/octet-stream",))
    def get(self, request: Any, public_id: str) -> StreamingHttpResponse:
        file = find(batches.visible_files(self.caller), public_id)
        if not self.caller.may_read(file.user_id, file.key_id):
            self.caller.require("view_text")

        def build(meter: Meter) -> Iterator[bytes]:
            yield from files.content(file, meter)
            if file.purpose == "batch_output" and file.user_id == self.caller.user.pk and not file.used_at:
                writer.submit(lambda: File.objects.filter(pk=file.pk).update(used_at=database.now()))

        headers = {
            "Content-Disposition": content_disposition_header(True, printable(file.filename) or public_id),
            "X-Accel-Buffering": "no",
        }
        content = replies.stream(self.caller.user.pk, build)
        return StreamingHttpResponse(content, content_type="application/octet-stream", headers=headers)


def find(among: QuerySet[File], public_id: str, param: str | None = None) -> File:
    if not public_id.isprintable() or (file := among.filter(public_id=public_id).first()) is None:
        raise ApiError("not_found", f"There is no file {quoted(public_id)}.", param)
    return file


def _read_form(http: Any) -> tuple[Any, Any]:
    if int(http.META.get("CONTENT_LENGTH") or 0) > limits.UPLOAD_BYTES:
        raise uploads.too_large()
    if http.content_type == "multipart/form-data":
        http.META.setdefault("CONTENT_LENGTH", body_size(http))  # Django reads no form that was sent in chunks
        try:
            if upload := http.FILES.get("file"):
                return http.POST, upload
        except MultiPartParserError as error:
            raise malformed(error) from None
        except OSError as error:
            raise ApiError("database_unavailable", f"The file cannot be stored just now: {error.strerror}.") from None
    message = "Send the file as the field `file` of a multipart form, as `curl -F purpose=batch -F file=@FILE` does."
    raise ApiError("missing_field", message, "file")


def _describe(file: File) -> dict[str, Any]:
    return {
        "id": file.public_id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": timestamp(file.created_at),
        "expires_at": timestamp(file.expires_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
        "status_details": file.faults and file.faults[0]["message"],
    }
