"""Starting and cancelling a batch in the console, and the way to its results."""

from collections.abc import Iterator, Sequence
from typing import Any

from django import forms
from django.contrib import messages
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from requests_app.admin.actions import ActionsAdmin, row_action
from requests_app.admin.files import UploadForm, download_address
from requests_app.admin.formats import counted
from requests_app.admin.forms import MetadataField, NoteForm, add_error, is_first_submission
from requests_app.admin.pages import caller_of, go_back, granted_to_all, render, url
from requests_app.api.batches import uploads, views
from requests_app.api.batches.lines import PROTOCOLS, route_of
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError, invalid
from requests_app.core.writer import write_urgent, writer
from requests_app.models import Batch, File, FileLine
from requests_app.models.fields import printable
from requests_app.operations import batches

OFFERED_FILES = 100


class BatchForm(UploadForm):
    field_order = ["file", "input_file_id", "endpoint", "key"]

    input_file_id = forms.ChoiceField(required=False, label="Or a file that you have uploaded")
    endpoint = forms.ChoiceField(
        required=False, choices=[("", "As its first line says"), *((each, each) for each in PROTOCOLS)]
    )
    completion_window = forms.CharField(initial="24h", help_text="How long it may take, such as 90m, 24h or 7d.")
    metadata = MetadataField()

    def __init__(self, http: HttpRequest) -> None:
        super().__init__(http)
        own = File.objects.available().filter(user=caller_of(http).user, purpose="batch", faults=None).order_by("-pk")
        field: Any = self.fields["input_file_id"]
        named = ((each.public_id, printable(f"{each.filename[:80]} ({each})")) for each in own[:OFFERED_FILES])
        field.choices = [("", "None"), *named]
        self.fields["file"].required = False
        self.fields["keep"].label = "Keep its results (seconds)"

    def clean(self) -> None:
        if not self.errors and bool(self.cleaned_data["file"]) == bool(self.cleaned_data["input_file_id"]):
            self.add_error("file", "Choose a file to upload, or one that you have uploaded, but not both.")

    def start(self) -> Batch | None:
        """None if this very form has started one before."""
        given, keep, sender = self.cleaned_data, self.cleaned_data["keep"], self.sender()
        fields = {name: given[name] for name in ("completion_window", "metadata")}
        uploaded = given["file"] and self.upload(None)

        @transaction.atomic
        def create(body: views.BatchBody) -> Batch | None:
            return views.start(sender, body) if is_first_submission(self.http) else None

        batch = None
        try:
            file = uploaded.public_id if uploaded else given["input_file_id"]
            fields |= {"input_file_id": file, "endpoint": given["endpoint"] or _first_endpoint(file)}
            body = views.BatchBody.read(fields | {"output_expires_after": keep and {"seconds": keep}})
            return (batch := writer.submit(create, body).result())
        finally:
            if uploaded and not batch:
                self.discard(uploaded)


def _first_endpoint(file: str) -> Any:
    first = FileLine.objects.filter(file__public_id=file, position=0).values_list("data", flat=True).first()
    if first and (endpoint := route_of(uploads.parse(bytes(first)).get("url"))) in tuple(PROTOCOLS):
        return endpoint
    raise invalid("endpoint", "must be chosen, since the file's first line names none that a batch can call")


def _may_cancel(caller: Caller, batch: Batch) -> bool:
    return caller.can_in(batch.team_id, "abort_request") or batch.user_id == caller.user.pk


class BatchActions(ActionsAdmin):
    has_add_permission = granted_to_all

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        form, back = BatchForm(request), self.list_url(request)
        try:
            if form.is_valid():
                if batch := form.start():
                    messages.success(request, f"Started {batch}, with {counted(batch.total, 'line')}.")
                else:
                    messages.warning(request, "That form had already started its batch, so no other was started.")
                return redirect(back)
        except ApiError as error:
            add_error(form, error)
        return form.page(title="Start a batch", verb="Start", back=back)

    @row_action("Cancel", _may_cancel, lambda batch: batch.status == Batch.Status.IN_PROGRESS)
    def cancel_row(self, request: HttpRequest, batch: Batch) -> HttpResponse:
        form, back = NoteForm(request.POST if request.method == "POST" else None), self.list_url(request)
        if not form.is_valid():
            lead = (
                f"{batch.completed + batch.failed:,} of the {batch.total:,} lines of {batch.user}'s {batch} have ended,"
                " and their results are kept. All others are stopped. This cannot be undone."
            )
            page: dict[str, Any] = {"title": "Cancel this batch", "lead": lead, "button_class": "danger"}
            return render(request, "form", form=form, back=back, **page)
        outcome = write_urgent(batches.cancel, batch, caller_of(request).as_actor(form.cleaned_data["note"]))
        if outcome.cancelled:
            return self.done(
                request, f"Cancelled {batch}, and aborted {counted(len(outcome.stopped), 'live request')}."
            )
        batch.refresh_from_db()
        messages.warning(request, f"Nothing was changed: {batch} is {batch.get_status_display().lower()}.")
        return go_back(request, back)

    def prepare_rows(self, request: HttpRequest, rows: Sequence[Any]) -> None:
        super().prepare_rows(request, rows)
        caller, ended = caller_of(request), [batch for batch in rows if batch.finished_at]
        wanted = [pk for batch in ended for pk in (batch.output_file_id, batch.error_file_id)]
        found = batches.visible_files(caller).filter(pk__in=wanted) if wanted else ()
        readable = {file.pk: file for file in found if caller.may_read(file.user_id, file.key_id)}
        for batch in rows:
            kinds = {
                "Results": batch.completed and batch.output_file_id,
                "Errors": batch.failed and batch.error_file_id,
            }
            batch.downloads = [
                (words, download_address(request, readable[pk])) for words, pk in kinds.items() if pk in readable
            ]

    def row_links(self, caller: Caller, batch: Any) -> Iterator[tuple[str, str]]:
        if caller.can_somewhere("view_request"):
            yield "Requests", url("request_changelist", batch=batch.public_id)
        yield from batch.downloads
