"""/api/keys/ and /api/tokens/."""

from typing import Any

from rest_framework.response import Response

from requests_app.admission.bodies import INT32, INT64
from requests_app.admission.fields import Boolean, Future, Integer, Name, StrictSerializer
from requests_app.api.base import ApiView
from requests_app.api.control import pages
from requests_app.api.control.aborts import NoteBody
from requests_app.api.control.filters import KeyFilters
from requests_app.api.control.serializers import KeySerializer, TokenSerializer
from requests_app.auth import keys
from requests_app.core import limits, threads
from requests_app.core.errors import ApiError, quoted
from requests_app.core.writer import write_urgent, writer
from requests_app.models import ApiKey
from requests_app.models.keys import QUOTAS
from requests_app.operations import audit, key_changes

TOKEN_SECONDS = 600


class KeyChangeBody(NoteBody):
    refuses_null: tuple[str, ...] = ("name",)

    name = Name(100)
    expires_at = Future()
    max_live_requests = Integer(0, INT32)
    requests_per_minute = Integer(0, INT32)
    tokens_per_day = Integer(0, INT64)
    min_priority = Integer(-INT32, INT32)


class NewKeyBody(KeyChangeBody):
    refuses_null = ()

    user = Name(150, required=True)


class RevokeBody(NoteBody):
    abort = Boolean()


class TokenBody(StrictSerializer):
    refuses_unknown_fields = True

    end_user = Name(limits.NAME_LENGTH, required=True, plain=False)
    expires_in = Integer(1, limits.TOKEN_SECONDS)


class KeysView(ApiView):
    def get(self, request: Any) -> Response:
        self.caller.require("view_apikey")
        chosen = KeyFilters.read(request.query_params, ApiKey.objects.select_related("user"), pages.PARAMETERS)
        return pages.page(chosen.qs, request, KeySerializer)

    def post(self, request: Any) -> Response:
        self.caller.require("add_apikey")
        terms = {"name": "made over REST"} | NewKeyBody.read(self.read_body())
        user, actor = terms.pop("user"), self.caller.as_actor(terms.pop("note", ""))
        key, secret = writer.submit(key_changes.create, user, terms, actor).result()
        return Response(KeySerializer(key).data | {"key": secret}, status=201, headers={"Cache-Control": "no-store"})


class KeyRevokeView(ApiView):
    post_threads = threads.aborts

    def post(self, request: Any, public_id: str) -> Response:
        return _revoke(self, public_id)


class KeyView(ApiView):
    post_threads = threads.aborts

    def get(self, request: Any, public_id: str) -> Response:
        self.caller.require("view_apikey")
        return Response(KeySerializer(_find(public_id)).data)

    def patch(self, request: Any, public_id: str) -> Response:
        self.caller.require("change_apikey")
        terms = KeyChangeBody.read(body := self.read_body())
        actor = self.caller.as_actor(terms.pop("note", ""))
        lifted = {name: None for name in ("expires_at", *QUOTAS) if name in body}
        writer.submit(key_changes.change, _find(public_id), lifted | terms, actor).result()
        return Response(KeySerializer(_find(public_id)).data)

    def delete(self, request: Any, public_id: str) -> Response:
        return _revoke(self, public_id)


class TokensView(ApiView):
    def post(self, request: Any) -> Response:
        caller = self.caller
        if caller.token:
            raise ApiError("permission_denied", "A browser token cannot make tokens. Use an API key.")
        body = TokenBody.read(self.read_body())
        wanted = caller.user, caller.key, body["end_user"], body.get("expires_in", TOKEN_SECONDS)
        token, secret = writer.submit(keys.issue_token, *wanted).result()
        reply = TokenSerializer({"token": secret, "expires_at": token.expires_at}).data
        return Response(reply, status=201, headers={"Cache-Control": "no-store"})


def _revoke(view: ApiView, public_id: str) -> Response:
    view.caller.require("revoke_apikey")
    body = RevokeBody.read(view.read_body(empty={}))
    if abort := body.get("abort", False):
        view.caller.require("abort_request")
    stopped = write_urgent(key_changes.revoke, _find(public_id), abort, view.caller.as_actor(body.get("note", "")))
    return Response(KeySerializer(_find(public_id)).data | audit.stopped_result(stopped))


def _find(public_id: str) -> ApiKey:
    key = ApiKey.objects.select_related("user").filter(public_id=public_id).first() if public_id.isprintable() else None
    if key is None:
        raise ApiError("not_found", f"There is no key with the id {quoted(public_id)}.")
    return key
