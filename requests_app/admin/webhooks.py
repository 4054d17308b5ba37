"""Webhooks and their deliveries."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from django import forms
from django.contrib import admin, messages
from django.db.models import Count, OuterRef, Subquery
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.html import format_html

from requests_app.admin.actions import ActionsAdmin, row_action
from requests_app.admin.edits import EditForm
from requests_app.admin.formats import counted, format_second
from requests_app.admin.forms import NoteForm, is_first_submission
from requests_app.admin.pages import caller_of, column, granted_to_all, render, url
from requests_app.api.control.webhooks import WebhookBody
from requests_app.auth.callers import Actor, Caller
from requests_app.core import limits
from requests_app.core.writer import writer
from requests_app.lifecycle import outbox
from requests_app.models import Delivery, Team, Webhook
from requests_app.models.fields import printable
from requests_app.operations import webhooks


def _may_change(caller: Caller, webhook: Webhook) -> bool:
    return caller.can_in(webhook.team_id, "change_webhook") or webhook.user_id == caller.user.pk


def _fields(caller: Caller) -> dict[str, Any]:
    """Only what the caller may hear of is offered."""
    sees_all = caller.can("view_request")
    teams = (Team.objects.all() if sees_all else Team.objects.filter(pk__in=caller.teams)).order_by("name")
    scopes = [("own", "Your own work"), *[("all", "Everyone's work")] * sees_all]
    scopes += [(f"team {team}", f"The work of the team {team}") for team in teams]
    events = [(name, name) for name in outbox.TYPES if name != "engine.lost" or caller.can("view_engine")]
    return {
        "url": forms.CharField(label="URL", max_length=limits.URL_LENGTH, help_text="Each event is posted to it."),
        "scope": forms.ChoiceField(choices=scopes, label="It hears of"),
        "events": forms.MultipleChoiceField(choices=events, widget=forms.CheckboxSelectMultiple),
    }


class WebhookPages(ActionsAdmin):
    list_per_page = 50
    has_view_permission = granted_to_all

    def confirm(self, request: HttpRequest, change: Any, row: Any, report: str, **page: Any) -> HttpResponse:
        form = NoteForm(request.POST if request.method == "POST" else None)
        if not form.is_valid():
            return render(request, "form", form=form, back=self.list_url(request), **page)
        writer.submit(change, row, caller_of(request).as_actor(form.cleaned_data["note"])).result()
        return self.done(request, report)


@admin.register(Webhook)
class WebhookAdmin(WebhookPages):
    list_display = ["public_id", "host", "wanted", "scope", "user", "team", "undelivered", "links"]
    fields = ["public_id", "address", "wanted", "scope", "user", "team", "undelivered", "links"]
    search_fields = ["public_id", "user__username", "team__name"]
    empty_text = "There is no webhook. Add one, and Reins calls your server when a batch or a request ends."
    has_add_permission = granted_to_all

    host = column("url", "host", lambda address: urlsplit(address).hostname)  # the rest of a URL may be a secret
    address = column("url", "URL")
    wanted = column("events", "events", ", ".join)

    def get_queryset(self, request: HttpRequest) -> Any:
        pending = Delivery.objects.filter(webhook=OuterRef("pk"), due_at__isnull=False).values("webhook")
        count, failing = (
            Subquery(rows.annotate(count=Count("pk")).values("count"))
            for rows in (pending, pending.filter(outcome__isnull=False))
        )
        return webhooks.visible(caller_of(request)).annotate(pending=count, failing=failing).order_by("-id")

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        """Shows the secret in the reply itself. A message after a redirect would put the secret in a cookie."""
        caller, back = caller_of(request), self.list_url(request)
        form = EditForm(request, _fields(caller), {})

        def create(actor: Actor) -> tuple[Webhook | None, list[Any]]:
            scope, _, name = form.cleaned_data["scope"].partition(" ")
            body = WebhookBody.read({name: form.cleaned_data[name] for name in ("url", "events")})
            wanted = body.url, body.events, scope, Team.objects.filter(name=name).first()
            return webhooks.create(caller, actor, *wanted) if is_first_submission(request) else None, []

        if form.is_valid() and (made := form.attempt(create)):
            lead = f"This secret signs the events of {made}. Copy it now: it cannot be shown again."
            return render(request, "secret", title="New webhook", lead=lead, secret=made.secret, address=back)
        if form.is_saved:
            said = "That form had already made its webhook, so no other was made. A secret is shown only once."
            messages.warning(request, f"{said} If you missed it, delete the webhook and make another.")
            return redirect(back)
        return form.page(title="Create a webhook", verb="Create", back=back)

    @row_action("Delete", _may_change)
    def remove_row(self, request: HttpRequest, webhook: Any) -> HttpResponse:
        lead = (
            f"{webhook.user}'s {webhook}, for {urlsplit(webhook.url).hostname}, gets no more events, not even those"
            f" that are waiting. It has {counted(webhook.pending or 0, 'event')} waiting now. This cannot be undone."
        )
        page = {"title": "Delete this webhook", "lead": lead, "button_class": "danger"}
        return self.confirm(request, webhooks.delete, webhook, f"Deleted {webhook}.", **page)

    def row_links(self, caller: Caller, webhook: Webhook) -> Iterator[tuple[str, str]]:
        yield "Deliveries", url("delivery_changelist", webhook=webhook.pk)

    def undelivered(self, webhook: Any) -> str:
        failing = format_html(' <span class="status failing">{} failing</span>', webhook.failing)
        return format_html("{}{}", webhook.pending or 0, failing if webhook.failing else "")


class DeliveryStatusFilter(admin.SimpleListFilter):
    title = parameter_name = "status"
    CONDITIONS: dict[str, dict[str, Any]] = {
        "pending": {"status": Delivery.Status.PENDING, "outcome__isnull": True},
        "failing": {"status": Delivery.Status.PENDING, "outcome__isnull": False},
        "delivered": {"status": Delivery.Status.DELIVERED},
        "failed": {"status": Delivery.Status.FAILED},
    }

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(name, name.capitalize()) for name in self.CONDITIONS]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(**self.CONDITIONS.get(self.value() or "", {}))


@admin.register(Delivery)
class DeliveryAdmin(WebhookPages):
    list_display = ["event", "sent_to", "created", "state", "attempts", "links"]
    fields = ["event", "sent_to", "created", "state", "attempts"]
    list_display_links = None
    list_filter = [DeliveryStatusFilter]
    list_select_related = ["webhook"]
    search_fields = ["event_id__exact", "type__exact", "data"]
    search_help_text = "An event's id or type, or the id that it is about."
    empty_text = "No event has been sent to a webhook."

    created = column("created_at", "created", format_second)

    def get_queryset(self, request: HttpRequest) -> Any:
        return Delivery.objects.filter(webhook__in=webhooks.visible(caller_of(request))).order_by("-id")

    @row_action("Send again", lambda caller, delivery: _may_change(caller, delivery.webhook))
    def resend_row(self, request: HttpRequest, delivery: Delivery) -> HttpResponse:
        lead = f"{delivery.type} for {delivery.data['id']} goes to {delivery.webhook} again, with the same id."
        report = f"{delivery} is queued to be sent again."
        return self.confirm(request, webhooks.resend, delivery, report, title="Send again", lead=lead)

    def event(self, delivery: Delivery) -> str:
        html = '{}<div class="label">{}</div><div class="label">{}</div>'
        return format_html(html, delivery.type, delivery.data["id"], delivery.event_id)

    def sent_to(self, delivery: Delivery) -> str:
        return format_html('{}<div class="label">{}</div>', urlsplit(delivery.webhook.url).hostname, delivery.webhook)

    @admin.display(description="status")
    def state(self, delivery: Delivery) -> str:
        following = f"The next attempt is at {format_second(delivery.due_at)}." if delivery.due_at else ""
        html = '<span class="status {0}">{0}</span><div class="label">{1} {2}</div>'
        is_failing = delivery.status == Delivery.Status.PENDING and delivery.outcome
        return format_html(
            html, "failing" if is_failing else delivery.status, printable(delivery.outcome) or "", following
        )
