"""Webhooks and their deliveries. A webhook is created over REST, by the user whose work it is to hear of."""

from typing import Any
from urllib.parse import urlsplit

from django.contrib import admin, messages
from django.db.models import Count, OuterRef, Subquery
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern, path
from django.utils.html import format_html

from requests_app.admin.formats import counted, format_second
from requests_app.admin.forms import NoteForm
from requests_app.admin.pages import ReadOnlyAdmin, buttons, caller_of, column, go_back, granted_in_teams, render, url
from requests_app.core.writer import writer
from requests_app.models import Delivery, Webhook
from requests_app.operations import webhooks


class WebhookPages(ReadOnlyAdmin):
    list_display_links = None
    list_per_page = 50
    has_view_permission = granted_in_teams("view_webhook")

    def confirm(self, request: HttpRequest, webhook: Webhook, title: str, lead: str, change: Any, row: Any) -> Any:
        """Returns the page that asks, or None once `change` has been made."""
        caller, form = caller_of(request), NoteForm(request.POST if request.method == "POST" else None)
        if not webhooks.visible(caller, "change_webhook").filter(pk=webhook.pk).exists():
            caller.require("change_webhook")
        if not form.is_valid():
            return render(request, "form", title=title, lead=lead, form=form, opts=self.opts)
        writer.submit(change, row, caller.as_actor(form.cleaned_data["note"])).result()
        return None


@admin.register(Webhook)
class WebhookAdmin(WebhookPages):
    list_display = ["public_id", "host", "wanted", "scope", "user", "team", "undelivered", "links"]
    fields = ["public_id", "host", "wanted", "scope", "user", "team"]
    search_fields = ["public_id", "user__username", "team__name"]

    host = column("url", "host", lambda address: urlsplit(address).hostname)  # the rest of a URL may be a secret
    wanted = column("events", "events", ", ".join)

    def get_queryset(self, request: HttpRequest) -> Any:
        pending = Delivery.objects.filter(webhook=OuterRef("pk"), due_at__isnull=False).values("webhook")
        count = Subquery(pending.annotate(count=Count("pk")).values("count"))
        return webhooks.visible(caller_of(request)).annotate(pending=count).order_by("-id")

    def get_urls(self) -> list[URLPattern]:
        remove = self.admin_site.admin_view(self.remove_view)
        return [path("<int:pk>/remove/", remove, name="requests_app_webhook_remove"), *super().get_urls()]

    def remove_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        webhook = get_object_or_404(self.get_queryset(request), pk=pk)
        lead = (
            f"{webhook.user}'s {webhook} gets no more events. It has {counted(webhook.pending or 0, 'event')} waiting."
        )
        if page := self.confirm(request, webhook, "Delete this webhook", lead, webhooks.delete, webhook):
            return page
        messages.success(request, f"Deleted {webhook}.")
        return go_back(request, url("webhook_changelist"))

    def undelivered(self, webhook: Any) -> int:
        return webhook.pending or 0

    @admin.display(description="actions")
    def links(self, webhook: Webhook) -> str:
        deliveries = "Deliveries", url("delivery_changelist", webhook=webhook.pk), ""
        return buttons(deliveries, ("Delete", url("webhook_remove", webhook.pk), webhook.public_id))


@admin.register(Delivery)
class DeliveryAdmin(WebhookPages):
    list_display = ["event", "sent_to", "created", "state", "attempts", "links"]
    fields = ["event", "sent_to", "created", "state", "attempts"]
    list_filter = ["status"]
    list_select_related = ["webhook"]
    search_fields = ["event_id__exact", "type__exact", "data"]
    search_help_text = "An event's id or type, or the id that it is about."
    show_full_result_count = False

    created = column("created_at", "created", format_second)

    def get_queryset(self, request: HttpRequest) -> Any:
        return Delivery.objects.filter(webhook__in=webhooks.visible(caller_of(request))).order_by("-id")

    def get_urls(self) -> list[URLPattern]:
        resend = self.admin_site.admin_view(self.resend_view)
        return [path("<int:pk>/resend/", resend, name="requests_app_delivery_resend"), *super().get_urls()]

    def resend_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        delivery = get_object_or_404(self.get_queryset(request), pk=pk)
        lead = f"{delivery.type} for {delivery.data['id']} goes to {delivery.webhook} again, with the same id."
        if page := self.confirm(request, delivery.webhook, "Send again", lead, webhooks.resend, delivery):
            return page
        messages.success(request, f"{delivery} is queued to be sent again.")
        return go_back(request, url("delivery_changelist"))

    def event(self, delivery: Delivery) -> str:
        html = '{}<div class="label">{}</div><div class="label">{}</div>'
        return format_html(html, delivery.type, delivery.data["id"], delivery.event_id)

    def sent_to(self, delivery: Delivery) -> str:
        return format_html('{}<div class="label">{}</div>', urlsplit(delivery.webhook.url).hostname, delivery.webhook)

    @admin.display(description="status")
    def state(self, delivery: Delivery) -> str:
        following = f"The next attempt is at {format_second(delivery.due_at)}." if delivery.due_at else ""
        html = '<span class="status {0}">{0}</span><div class="label">{1} {2}</div>'
        return format_html(html, delivery.status, delivery.outcome or "", following)

    @admin.display(description="actions")
    def links(self, delivery: Delivery) -> str:
        return buttons(("Send again", url("delivery_resend", delivery.pk), delivery.event_id))
