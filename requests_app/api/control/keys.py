"""/api/keys/ and /api/tokens/."""

from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar

from django.http import HttpResponseBase
from pydantic import Field, PlainValidator
from rest_framework.response import Response

from requests_app.api.aborts import PRINTABLE, NoteBody
from requests_app.api.base import ApiView
from requests_app.api.control import pages
from requests_app.api.control.filters import KeyFilters
from requests_app.api.control.serializers import KeySerializer, TokenSerializer
from requests_app.api.schemas import PAGING, STOPPED, TEXT, named, obj, operation, page
from requests_app.api.validation import INT32, INT64, Body, Length
from requests_app.auth import keys
from requests_app.core import limits, threads
from requests_app.core.errors import ApiError, quoted
from requests_app.core.writer import write_urgent, writer
from requests_app.models import ApiKey
from requests_app.models.teams import QUOTAS
from requests_app.operations import audit, key_changes

_REVOKED = {"allOf": [named("Key"), obj(stopped=STOPPED)]}


def _read_future_time(sent: Any) -> datetime:
    try:
        moment = datetime.fromisoformat(sent)
        moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"must be an ISO 8601 date or time, not {quoted(sent)}") from None
    if moment <= datetime.now(UTC):
        raise ValueError(f"must be in the future, not {quoted(sent)}")
    return moment


class KeyChangeBody(NoteBody):
    refuses_null: ClassVar[tuple[str, ...]] = ("name",)

    name: Annotated[str, Length(100, least=1), PRINTABLE] | None = None
    expires_at: Annotated[Any, PlainValidator(_read_future_time, datetime)] = None
    max_live_requests: int | None = Field(None, ge=0, le=INT32)
    requests_per_minute: int | None = Field(None, ge=0, le=INT32)
    tokens_per_day: int | None = Field(None, ge=0, le=INT64)
    min_priority: int | None = Field(None, ge=-INT32, le=INT32)


class NewKeyBody(KeyChangeBody):
    refuses_null = ()

    user: Annotated[str, Length(150, least=1), PRINTABLE]


class RevokeBody(NoteBody):
    abort: bool = False


class TokenBody(Body):
    refuses_unknown_fields = True

    end_user: Annotated[str, Length(limits.NAME_LENGTH, least=1)]
    expires_in: int = Field(600, ge=1, le=limits.TOKEN_SECONDS)


class KeysView(ApiView):
    @operation("list_keys", "List keys", page(named("Key")), filters=KeyFilters, query=PAGING)
    def get(self, request: Any) -> HttpResponseBase:
        self.caller.require("view_apikey")
        chosen = KeyFilters.read(request.query_params, ApiKey.objects.select_related("user"), pages.PARAMETERS)
        return pages.page(chosen.qs, request, pages.serialized(chosen.qs, KeySerializer))

    @operation("create_key", "Make a key", {"allOf": [named("Key"), obj(key=TEXT)]}, NewKeyBody, status=201)
    def post(self, request: Any) -> Response:
        self.caller.require("add_apikey")
        terms = {"name": "made over REST"} | NewKeyBody.read(body := self.read_body()).given()
        if "min_priority" in body:  # Null lifts the limit that a new key would have.
            terms.setdefault("min_priority", None)
        user, actor = terms.pop("user"), self.caller.as_actor(terms.pop("note", ""))
        key, secret = writer.submit(key_changes.create, user, terms, actor).result()
        return Response(KeySerializer(key).data | {"key": secret}, status=201, headers={"Cache-Control": "no-store"})


class KeyRevokeView(ApiView):
    post_threads = threads.aborts

    @operation("revoke_key", "Revoke a key, and abort its work", _REVOKED, RevokeBody)
    def post(self, request: Any, public_id: str) -> Response:
        return _revoke(self, public_id)


class KeyView(ApiView):
    post_threads = threads.aborts

    @operation("read_key", "Describe a key", named("Key"))
    def get(self, request: Any, public_id: str) -> Response:
        self.caller.require("view_apikey")
        return Response(KeySerializer(_find(public_id)).data)

    @operation("change_key", "Change a key; null lifts a limit", named("Key"), KeyChangeBody)
    def patch(self, request: Any, public_id: str) -> Response:
        self.caller.require("change_apikey")
        terms = KeyChangeBody.read(body := self.read_body()).given()
        actor = self.caller.as_actor(terms.pop("note", ""))
        lifted = {name: None for name in ("expires_at", *QUOTAS) if name in body}  # null lifts a limit
        writer.submit(key_changes.change, _find(public_id), lifted | terms, actor).result()
        return Response(KeySerializer(_find(public_id)).data)

    @operation("delete_key", "Revoke a key", _REVOKED)
    def delete(self, request: Any, public_id: str) -> Response:
        return _revoke(self, public_id)


class TokensView(ApiView):
    @operation("create_token", "Make a browser token", TokenSerializer, TokenBody, status=201)
    def post(self, request: Any) -> Response:
        caller = self.caller
        if caller.token:
            raise ApiError("permission_denied", "A browser token cannot make tokens. Use an API key.")
        body = TokenBody.read(self.read_body())
        wanted = caller.user, caller.key, body.end_user, body.expires_in
        token, secret = writer.submit(keys.issue_token, *wanted).result()
        reply = TokenSerializer({"token": secret, "expires_at": token.expires_at}).data
        return Response(reply, status=201, headers={"Cache-Control": "no-store"})


def _revoke(view: ApiView, public_id: str) -> Response:
    view.caller.require("revoke_apikey")
    body = RevokeBody.read(view.read_body(empty={}))
    if body.abort:
        view.caller.require("abort_request")
    stopped = write_urgent(key_changes.revoke, _find(public_id), body.abort, view.caller.as_actor(body.note))
    return Response(KeySerializer(_find(public_id)).data | audit.stopped_result(stopped))


def _find(public_id: str) -> ApiKey:
    key = ApiKey.objects.select_related("user").filter(public_id=public_id).first() if public_id.isprintable() else None
    if key is None:
        raise ApiError("not_found", f"There is no key with the id {quoted(public_id)}.")
    return key
