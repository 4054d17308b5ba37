"""/api/webhooks/."""

from typing import Annotated, Any, Literal

from django.http import HttpResponseBase
from pydantic import AfterValidator, Field
from rest_framework import serializers
from rest_framework.response import Response

from requests_app.api.aborts import Name, NoteBody
from requests_app.api.base import ApiView
from requests_app.api.control import pages
from requests_app.api.control.filters import StrictFilters
from requests_app.api.control.teams import find_team
from requests_app.api.schemas import BOOLEAN, PAGING, TEXT, named, obj, operation, page
from requests_app.auth.callers import Caller
from requests_app.core import addresses
from requests_app.core.errors import ApiError, quoted
from requests_app.core.writer import writer
from requests_app.models import Delivery, Webhook
from requests_app.operations import webhooks


class WebhookSerializer(serializers.ModelSerializer):
    id = serializers.CharField(source="public_id")
    user = serializers.CharField(source="user.username")
    team = serializers.CharField(source="team.name", allow_null=True)
    events = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Webhook
        fields = ["id", "url", "events", "scope", "user", "team", "created_at"]


class DeliverySerializer(serializers.ModelSerializer):
    id = serializers.CharField(source="event_id")
    data = serializers.DictField()  # type: ignore[assignment]

    class Meta:
        model = Delivery
        fields = ["id", "type", "data", "created_at", "status", "attempts", "attempted_at", "due_at", "outcome"]


class WebhookBody(NoteBody):
    url: Annotated[str, AfterValidator(addresses.check_url)]
    events: list[str] = Field(min_length=1, max_length=100, fail_fast=True)
    scope: Literal["own", "team", "all"] | None = None
    team: Name | None = None


class WebhooksView(ApiView):
    @operation("list_webhooks", "List webhooks", page(named("Webhook")), filters=StrictFilters, query=PAGING)
    def get(self, request: Any) -> HttpResponseBase:
        rows = StrictFilters.read(request.query_params, webhooks.visible(self.caller), pages.PARAMETERS).qs
        return pages.page(rows, request, pages.serialized(rows, WebhookSerializer))

    @operation(
        "create_webhook",
        "Add a webhook",
        {"allOf": [named("Webhook"), obj(secret=TEXT)]},
        WebhookBody,
        {"url": "https://your-server.invalid/reins", "events": ["batch.*"]},
        status=201,
    )
    def post(self, request: Any) -> Response:
        caller = self.caller
        caller.require_no_token()
        body = WebhookBody.read(self.read_body())
        team = find_team(caller, body.team, "view_request", "team") if body.team else None
        scope, actor = body.scope or ("team" if team else "own"), caller.as_actor(body.note)
        made = writer.submit(webhooks.create, caller, actor, body.url, body.events, scope, team).result()
        reply = WebhookSerializer(made).data | {"secret": made.secret}
        return Response(reply, status=201, headers={"Cache-Control": "no-store"})


class WebhookView(ApiView):
    @operation("read_webhook", "Describe a webhook", named("Webhook"))
    def get(self, request: Any, public_id: str) -> Response:
        return Response(WebhookSerializer(_find(self.caller, public_id)).data)

    @operation("delete_webhook", "Delete a webhook", obj(id=TEXT, deleted=BOOLEAN))
    def delete(self, request: Any, public_id: str) -> Response:
        webhook, note = _find(self.caller, public_id, "change_webhook"), NoteBody.read(self.read_body(empty={})).note
        writer.submit(webhooks.delete, webhook, self.caller.as_actor(note)).result()
        return Response({"id": public_id, "deleted": True})


class DeliveriesView(ApiView):
    @operation(
        "list_deliveries", "List a webhook's events", page(named("Delivery")), filters=StrictFilters, query=PAGING
    )
    def get(self, request: Any, public_id: str) -> HttpResponseBase:
        deliveries = _find(self.caller, public_id).deliveries.all()
        rows = StrictFilters.read(request.query_params, deliveries, pages.PARAMETERS).qs
        return pages.page(rows, request, pages.serialized(rows, DeliverySerializer))


class ResendView(ApiView):
    @operation("resend", "Send an event again", named("Delivery"), NoteBody)
    def post(self, request: Any, public_id: str, name: str) -> Response:
        webhook, note = _find(self.caller, public_id, "change_webhook"), NoteBody.read(self.read_body(empty={})).note
        if not name.isprintable() or (delivery := webhook.deliveries.filter(event_id=name).first()) is None:
            raise ApiError("not_found", f"This webhook has no event {quoted(name)}.")
        writer.submit(webhooks.resend, delivery, self.caller.as_actor(note)).result()
        delivery.refresh_from_db()
        return Response(DeliverySerializer(delivery).data)


def _find(caller: Caller, public_id: str, permission: str = "view_webhook") -> Webhook:
    visible = webhooks.visible(caller)
    if not public_id.isprintable() or (webhook := visible.filter(public_id=public_id).first()) is None:
        raise ApiError("not_found", f"There is no webhook {quoted(public_id)}.")
    if not webhooks.visible(caller, permission).filter(pk=webhook.pk).exists():
        caller.require(permission)
    return webhook
