"""The list of batches, with their progress, and cancelling one."""

from typing import Any

from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern, path
from django.utils.html import format_html, format_html_join

from requests_app.admin.formats import counted, format_second
from requests_app.admin.forms import NoteForm
from requests_app.admin.pages import ReadOnlyAdmin, buttons, caller_of, column, go_back, granted_in_teams, render, url
from requests_app.core.errors import ApiError
from requests_app.core.writer import write_urgent
from requests_app.models import Batch
from requests_app.models.fields import printable
from requests_app.operations import batches

COLUMNS = ("public_id", "state", "progress", "user", "team", "created", "links")


@admin.register(Batch)
class BatchAdmin(ReadOnlyAdmin):
    list_display = COLUMNS
    list_per_page = 50
    fields = [*COLUMNS, "endpoint", "model_name", "expires", "ended", "tokens", "faults"]
    list_filter = ["status"]
    list_select_related = ["user", "team"]
    search_fields = ["public_id", "user__username", "team__name"]
    ordering = ["-id"]
    has_view_permission = granted_in_teams("view_request")

    created = column("created_at", "created", format_second, sortable=True)
    expires = column("expires_at", "window ends", format_second)
    ended = column("finished_at", "ended", format_second)
    model_name = column("model", "model")

    def get_queryset(self, request: HttpRequest) -> Any:
        return caller_of(request).batches("view_request").order_by("-id")

    def get_urls(self) -> list[URLPattern]:
        cancel = self.admin_site.admin_view(self.cancel_view)
        return [path("<int:pk>/cancel/", cancel, name="requests_app_batch_cancel"), *super().get_urls()]

    def cancel_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        caller, batch = caller_of(request), get_object_or_404(self.get_queryset(request), pk=pk)
        if not caller.batches("abort_request").filter(pk=pk).exists():
            raise ApiError("permission_denied", "You may see this batch, but not cancel it.")
        form = NoteForm(request.POST if request.method == "POST" else None)
        if not form.is_valid():
            lead = (
                f"{batch.completed + batch.failed:,} of the {batch.total:,} lines of {batch.user}'s {batch} have ended,"
                " and their results are kept. All others are stopped. This cannot be undone."
            )
            page: dict[str, Any] = {"title": "Cancel this batch", "lead": lead, "button_class": "danger"}
            return render(request, "form", form=form, opts=self.opts, **page)
        outcome = write_urgent(batches.cancel, batch, caller.as_actor(form.cleaned_data["note"]))
        if outcome.cancelled:
            messages.success(
                request, f"Cancelled {batch}, and aborted {counted(len(outcome.stopped), 'live request')}."
            )
        else:
            batch.refresh_from_db()
            messages.warning(request, f"Nothing was changed: {batch} is {batch.get_status_display().lower()}.")
        return go_back(request, url("batch_changelist"))

    @admin.display(description="status", ordering="status")
    def state(self, batch: Batch) -> str:
        waiting = f"Waiting. {printable(batch.waiting)}" if batch.waiting else ""
        html = '<span class="status {}">{}</span><div class="label">{}</div>'
        return format_html(html, batch.status, batch.get_status_display().lower(), waiting)

    def progress(self, batch: Batch) -> str:
        """A line that was stopped counts as failed, so the bar's green part is what has results."""
        was_cut = batch.status not in (Batch.Status.IN_PROGRESS, Batch.Status.COMPLETED)
        rest = f", {batch.failed:,} {'failed or stopped' if was_cut else 'failed'}" if batch.failed else ""
        completed, failed = (f"{100 * count / (batch.total or 1):.1f}" for count in (batch.completed, batch.failed))
        return format_html(
            '<div class="bar"><span class="completed" style="width: {}%"></span>'
            '<span class="failed" style="width: {}%"></span></div><div class="label">{}</div>',
            completed,
            0 if was_cut else failed,
            f"{batch.completed:,} of {batch.total:,} completed{rest}",
        )

    @admin.display(description="actions")
    def links(self, batch: Batch) -> str:
        links = [("Requests", url("request_changelist", batch=batch.public_id), "")]
        if batch.status == Batch.Status.IN_PROGRESS:
            links.append(("Cancel", url("batch_cancel", batch.pk), batch.public_id))
        return buttons(*links)

    def tokens(self, batch: Batch) -> str:
        return f"{batch.prompt_tokens:,} in, {batch.completion_tokens:,} out"

    @admin.display(description="errors")
    def faults(self, batch: Batch) -> str | None:
        return (
            format_html_join("", "<div>{}</div>", ([printable(each["message"])] for each in batch.errors or ())) or None
        )
