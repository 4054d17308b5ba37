"""The files that batches read and write: listing, uploading, downloading and deleting them."""

from collections.abc import Iterator, Sequence
from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.template.defaultfilters import filesizeformat
from django.urls import reverse
from django.utils.html import format_html

from requests_app.admin.actions import ActionsAdmin, row_action
from requests_app.admin.formats import counted, format_second
from requests_app.admin.forms import NoteForm, add_error
from requests_app.admin.pages import caller_of, column, granted_to_all, render, url
from requests_app.api.batches import uploads
from requests_app.auth.callers import Caller
from requests_app.core import limits
from requests_app.core.errors import ApiError
from requests_app.core.writer import writer
from requests_app.models import ApiKey, File
from requests_app.models.fields import printable
from requests_app.operations import batches

SHOWN_FAULTS = 5


def download_address(http: HttpRequest, file: File) -> str:
    return f"{http.META['SCRIPT_NAME']}/v1/files/{file.public_id}/content"


class UploadForm(forms.Form):
    file = forms.FileField(help_text="JSON Lines, with a request and its custom_id on each line.")
    key = forms.ModelChoiceField(
        ApiKey.objects.none(), to_field_name="public_id", help_text="One of your own. Its team and its limits apply."
    )
    keep = forms.IntegerField(
        required=False, min_value=1, max_value=10**9 - 1, label="Keep it (seconds)", help_text="Empty sets no time."
    )

    def __init__(self, http: HttpRequest) -> None:
        caller, self.http = caller_of(http), http
        data, files = (http.POST, http.FILES) if http.method == "POST" else (None, None)
        super().__init__(data, files, initial=http.GET.dict(), label_suffix="")
        field: Any = self.fields["key"]
        field.queryset = ApiKey.objects.working().filter(user=caller.user).order_by("-pk")
        field.required = not caller.may_generate
        field.empty_label = "None: use this login" if caller.may_generate else None

    def sender(self) -> Caller:
        caller, key = caller_of(self.http), self.cleaned_data["key"]
        return Caller(key.user, key) if key else caller

    def upload(self, keep_seconds: int | None) -> File:
        """A file that no batch could run is not kept."""
        sent = self.cleaned_data["file"]
        if sent.size > limits.FILE_BYTES:
            raise uploads.too_large()
        file = uploads.store(self.sender(), sent.file, sent.name, sent.size, keep_seconds)
        if file.faults:
            self.discard(file)
            raise ApiError("invalid_value", " ".join(each["message"] for each in file.faults[:SHOWN_FAULTS]), "file")
        return file

    def discard(self, file: File) -> None:
        writer.submit(batches.delete_file, file, self.sender().as_actor()).result()

    def page(self, **page: Any) -> HttpResponse:
        field: Any = self.fields["key"]
        if field.required and not field.queryset.exists():
            page["lead"] = "Your login cannot call models, and you have no working key. Make one for yourself first."
            may_add = caller_of(self.http).can_somewhere("add_apikey")
            page["others"] = [("Create a key", url("apikey_add") if may_add else reverse("account"))]
        return render(self.http, "form", 400 if self.errors else 200, form=self, **page)


@admin.register(File)
class FileAdmin(ActionsAdmin):
    list_display = ["named", "purpose", "size", "user", "team", "created", "expires", "links"]
    list_display_links = None
    list_per_page = 50
    list_select_related = ["user", "team"]
    fields = ["named", "purpose", "size", "user", "team", "created", "expires", "links"]
    search_fields = ["public_id", "user__username", "team__name", "filename"]
    empty_text = "There is no file. A batch reads its requests from one, and writes its results to others."
    has_view_permission = has_add_permission = granted_to_all

    created = column("created_at", "created", format_second, sortable=True)
    expires = column("expires_at", "expires", format_second)
    size = column("bytes", "size", filesizeformat, sortable=True)

    def get_queryset(self, request: HttpRequest) -> Any:
        return batches.visible_files(caller_of(request)).order_by("-id")

    def prepare_rows(self, request: HttpRequest, rows: Sequence[Any]) -> None:
        super().prepare_rows(request, rows)
        for file in rows:
            file.address = download_address(request, file)

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        form = UploadForm(request)
        try:
            if form.is_valid():
                file = form.upload(form.cleaned_data["keep"])
                return self.done(request, f"Uploaded {file}, with {counted(file.lines, 'line')}.")
        except ApiError as error:
            add_error(form, error)
        return form.page(title="Upload a file", verb="Upload", back=self.list_url(request))

    @row_action("Delete", batches.may_delete_file)
    def delete_row(self, request: HttpRequest, file: File) -> HttpResponse:
        form = NoteForm(request.POST if request.method == "POST" else None)
        if form.is_valid():
            writer.submit(batches.delete_file, file, caller_of(request).as_actor(form.cleaned_data["note"])).result()
            return self.done(request, f"Deleted {file}.")
        lead = f"{file.user}'s “{file.filename}” ({file}) goes for good. A batch that is running it still finishes."
        page: dict[str, Any] = {"title": "Delete this file", "verb": "Delete", "button_class": "danger"}
        return render(request, "form", form=form, lead=printable(lead), back=self.list_url(request), **page)

    def row_links(self, caller: Caller, file: Any) -> Iterator[tuple[str, str]]:
        if caller.may_read(file.user_id, file.key_id):
            yield "Download", file.address
        if file.user_id == caller.user.pk and file.purpose == "batch" and not file.faults:
            yield "Run", url("batch_add", input_file_id=file.public_id)

    @admin.display(description="file")
    def named(self, file: File) -> str:
        return format_html('{}<div class="label">{}</div>', printable(file.filename), file.public_id)
