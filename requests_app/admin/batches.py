"""The list of batches, with their progress."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join

from requests_app.admin.batch_actions import BatchActions
from requests_app.admin.formats import format_second
from requests_app.admin.pages import caller_of, column, granted_to_all
from requests_app.models import Batch
from requests_app.models.fields import printable

COLUMNS = ("public_id", "state", "progress", "user", "team", "created", "links")


@admin.register(Batch)
class BatchAdmin(BatchActions):
    list_display = COLUMNS
    list_per_page = 50
    fields = [*COLUMNS, "endpoint", "model_name", "expires", "ended", "tokens", "faults"]
    list_filter = ["status"]
    list_select_related = ["user", "team"]
    search_fields = ["public_id", "user__username", "team__name"]
    ordering = ["-id"]
    empty_text = "There is no batch. A batch runs a file of requests when the engines have room."
    has_view_permission = granted_to_all

    created = column("created_at", "created", format_second, sortable=True)
    expires = column("expires_at", "window ends", format_second)
    ended = column("finished_at", "ended", format_second)
    model_name = column("model", "model")

    def get_queryset(self, request: HttpRequest) -> Any:
        return caller_of(request).batches("view_request").order_by("-id")

    @admin.display(description="status", ordering="status")
    def state(self, batch: Batch) -> str:
        waiting = f"Waiting. {printable(batch.waiting.replace('`', ''))}" if batch.waiting else ""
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

    def tokens(self, batch: Batch) -> str:
        return f"{batch.prompt_tokens:,} in, {batch.completion_tokens:,} out"

    @admin.display(description="errors")
    def faults(self, batch: Batch) -> str | None:
        return (
            format_html_join("", "<div>{}</div>", ([printable(each["message"])] for each in batch.errors or ())) or None
        )
