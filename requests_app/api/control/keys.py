"""/api/keys/ and /api/tokens/."""

from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar

from django.http import HttpResponseBase
from pydantic import Field, PlainValidator
from rest_framework.response import Response

from requests_app.api.aborts import PRINTABLE, Name, NoteBody
from requests_app.api.base import ApiView
from requests_app.api.control import pages
from requests_app.api.control.filters import KeyFilters
from requests_app.api.control.limits import LimitsBody, lifted_by
from requests_app.api.control.serializers import KeySerializer, TokenSerializer
from requests_app.api.control.teams import find_team
from requests_app.api.schemas import PAGING, STOPPED, TEXT, named, obj, operation, page
from requests_app.api.validation import Body, Length
from requests_app.auth import keys
from requests_app.auth.callers import Caller
from requests_app.core import limits, threads
from requests_app.core.errors import ApiError, quoted
from requests_app.core.writer import write_urgent, writer
from requests_app.models import ApiKey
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


class KeyChangeBody(LimitsBody):
    refuses_null: ClassVar[tuple[str, ...]] = ("name", "team")

    name: Annotated[str, Length(100, least=1), PRINTABLE] | None = None
    expires_at: Annotated[Any, PlainValidator(_read_future_time, datetime)] = None
    team: Name | None = None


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
        visible = self.caller.keys("view_apikey").select_related("user", "team")
        chosen = KeyFilters.read(request.query_params, visible, pages.PARAMETERS)
        return pages.page(chosen.qs, request, pages.serialized(chosen.qs, KeySerializer))

    @operation(
        "create_key",
        "Make a key",
        {"allOf": [named("Key"), obj(key=TEXT)]},
        NewKeyBody,
        {"user": "NAME", "name": "laptop"},
        status=201,
    )
    def post(self, request: Any) -> Response:
        if not self.caller.teams:
            self.caller.require("add_apikey")
        terms = {"name": "made over REST"} | NewKeyBody.read(body := self.read_body()).given()
        if "min_priority" in body:  # Null lifts the limit that a new key would have.
            terms.setdefault("min_priority", None)
        if team := terms.get("team") or (self.caller.team and self.caller.team.name):
            terms["team"] = find_team(self.caller, team, "add_apikey", "team")
        elif not self.caller.can("add_apikey"):
            raise ApiError("permission_denied", "A team's admin can make only the team's keys. Send `team`.", "team")
        user, actor = terms.pop("user"), self.caller.as_actor(terms.pop("note", ""))
        key, secret = writer.submit(key_changes.create, user, terms, actor).result()
        return Response(KeySerializer(key).data | {"key": secret}, status=201, headers={"Cache-Control": "no-store"})


class KeyRevokeView(ApiView):
    post_threads = threads.aborts

    @operation("revoke_key", "Revoke a key, and abort its work", _REVOKED, RevokeBody, {"abort": False})
    def post(self, request: Any, public_id: str) -> Response:
        return _revoke(self, public_id)


class KeyView(ApiView):
    post_threads = threads.aborts

    @operation("read_key", "Describe a key", named("Key"))
    def get(self, request: Any, public_id: str) -> Response:
        return Response(KeySerializer(_find(self.caller, public_id, "view_apikey")).data)

    @operation(
        "change_key", "Change a key; null lifts a limit", named("Key"), KeyChangeBody, {"tokens_per_day": 1_000_000}
    )
    def patch(self, request: Any, public_id: str) -> Response:
        key = _find(self.caller, public_id, "change_apikey")
        terms = KeyChangeBody.read(body := self.read_body()).given()
        actor = self.caller.as_actor(terms.pop("note", ""))
        if "team" in terms:
            terms["team"] = find_team(self.caller, terms["team"], "change_apikey", "team")
        writer.submit(key_changes.change, key, lifted_by(body) | terms, actor).result()
        key.refresh_from_db()
        return Response(KeySerializer(key).data)

    @operation("delete_key", "Revoke a key", _REVOKED)
    def delete(self, request: Any, public_id: str) -> Response:
        return _revoke(self, public_id)


class TokensView(ApiView):
    @operation("create_token", "Make a browser token", TokenSerializer, TokenBody, {"end_user": "NAME"}, status=201)
    def post(self, request: Any) -> Response:
        caller = self.caller
        if caller.token:
            raise ApiError("permission_denied", "A browser token cannot make tokens. Use an API key.")
        if caller.is_local:
            raise ApiError("permission_denied", "A token acts for a key, and this call has none. Use an API key.")
        caller.require_generation()
        body = TokenBody.read(self.read_body())
        wanted = caller.user, caller.key, body.end_user, body.expires_in
        token, secret = writer.submit(keys.issue_token, *wanted).result()
        reply = TokenSerializer({"token": secret, "expires_at": token.expires_at}).data
        return Response(reply, status=201, headers={"Cache-Control": "no-store"})


def _revoke(view: ApiView, public_id: str) -> Response:
    key = _find(view.caller, public_id, "revoke_apikey")
    body = RevokeBody.read(view.read_body(empty={}))
    if body.abort and key.team_id not in view.caller.teams:
        view.caller.require("abort_request")
    stopped = write_urgent(key_changes.revoke, key, body.abort, view.caller.as_actor(body.note)).stopped
    key.refresh_from_db()
    return Response(KeySerializer(key).data | audit.stopped_result(stopped))


def _find(caller: Caller, public_id: str, permission: str) -> ApiKey:
    managed = caller.keys(permission)
    key = managed.select_related("user").filter(public_id=public_id).first() if public_id.isprintable() else None
    if key is None:
        raise ApiError("not_found", f"There is no key with the id {quoted(public_id)}.")
    return key
