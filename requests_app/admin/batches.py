"""The list of batches, with their progress, and cancelling one."""

from typing import Any

from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html, format_html_join

from requests_app.admin.pages import NoteForm, ReadOnlyAdmin, caller_of, column, format_time, render
from requests_app.core.errors import ApiError
from requests_app.core.writer import write_urgent
from requests_app.models import Batch
from requests_app.models.fields import printable
from requests_app.operations import batches


@admin.register(Batch)
class BatchAdmin(ReadOnlyAdmin):
    list_display = ["public_id", "state", "progress", "user", "team", "created", "links"]
    fields = [*list_display, "endpoint", "model_name", "expires", "ended", "tokens", "faults"]
    list_filter = ["status"]
    list_select_related = ["user", "team"]
    search_fields = ["public_id", "user__username", "team__name"]
    ordering = ["-id"]

    created = column("created_at", "created", format_time, sortable=True)
    expires = column("expires_at", "window ends", format_time)
    ended = column("finished_at", "ended", format_time)
    model_name = column("model", "model")

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return caller_of(request).can_somewhere("view_request")

    def has_module_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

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
            return render(request, "form", title="Cancel this batch", lead=lead, form=form, opts=self.opts)
        outcome = write_urgent(batches.cancel, batch, caller.as_actor(form.cleaned_data["note"]))
        if outcome.cancelled:
            messages.success(request, f"Cancelled {batch}, and aborted its {len(outcome.stopped)} live requests.")
        else:
            batch.refresh_from_db()
            messages.warning(request, f"Nothing was changed: {batch} is {batch.get_status_display().lower()}.")
        return redirect("admin:requests_app_batch_changelist")

    @admin.display(description="status", ordering="status")
    def state(self, batch: Batch) -> str:
        waiting = f"Waiting. {printable(batch.waiting)}" if batch.waiting else ""
        return format_html('{}<div class="label">{}</div>', batch.get_status_display(), waiting)

    def progress(self, batch: Batch) -> str:
        ended = batch.completed + batch.failed
        words = f"{ended:,} of {batch.total:,}" + f", {batch.failed:,} failed" * bool(batch.failed)
        bar = '<progress max="{}" value="{}" aria-label="Lines ended"></progress><div class="label">{}</div>'
        return format_html(bar, batch.total or 1, ended, words)

    @admin.display(description="actions")
    def links(self, batch: Batch) -> str:
        links = [(reverse("admin:requests_app_request_changelist", query={"batch": batch.public_id}), "Requests")]
        if batch.status == Batch.Status.IN_PROGRESS:
            links.append((reverse("admin:requests_app_batch_cancel", args=[batch.pk]), "Cancel"))
        return format_html_join(" ", '<a class="button" href="{}">{}</a>', links)

    def tokens(self, batch: Batch) -> str:
        return f"{batch.prompt_tokens:,} in, {batch.completion_tokens:,} out"

    @admin.display(description="errors")
    def faults(self, batch: Batch) -> str | None:
        return (
            format_html_join("", "<div>{}</div>", ([printable(each["message"])] for each in batch.errors or ())) or None
        )
