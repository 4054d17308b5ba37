"""Creating, changing and revoking keys."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from requests_app.auth import callers, keys
from requests_app.auth.callers import Actor
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.lifecycle import gate, transitions
from requests_app.lifecycle.changes import AbortCause, EndedRequest
from requests_app.models import ApiKey, Request
from requests_app.operations import audit


@transaction.atomic(savepoint=False)
def create(username: str, values: Mapping[str, Any], actor: Actor, operator: bool = False) -> tuple[ApiKey, str]:
    """Returns a new key and its secret. `values` has its name, expiry and quotas. A new user gets no password."""
    known = User.objects.filter(username=username).first()
    user = known or save_user(User(username=username, password=make_password(None)), "user")
    if not user.is_active:
        raise invalid("user", f"is {user}, who is disabled, so a key would not work. Enable them in the admin")
    # Whoever makes a key can use it, so they must already have all of its user's permissions.
    if actor.user and not actor.user.has_perms(user.get_all_permissions()):
        message = f"{user} has permissions that you lack, so you may not make a key for them."
        raise ApiError("permission_denied", message, "user")
    if operator:
        callers.make_operator(user)
    key, secret = keys.issue(user, **values)
    audit_creation(key, {**values, "new_user": not known} | ({"made_operator": True} if operator else {}), actor)
    return key, secret


def audit_creation(key: ApiKey, values: Mapping[str, Any], actor: Actor) -> None:
    audit.record(actor, audit.Action.KEY_CREATE, _selector(key), _to_json(values))


@transaction.atomic(savepoint=False)
def change(key: ApiKey, values: Mapping[str, Any], actor: Actor) -> None:
    row = ApiKey.objects.filter(pk=key.pk)
    before: Mapping[str, Any] = row.select_for_update(no_key=True).values().get()
    if changed := {name: value for name, value in values.items() if value != before[name]}:
        row.update(**changed)
        result = {"before": _to_json({name: before[name] for name in changed}), "after": _to_json(changed)}
        audit.record(actor, audit.Action.KEY_CHANGE, _selector(key), result)


@transaction.atomic(savepoint=False)
def revoke(key: ApiKey, abort: bool, actor: Actor) -> list[EndedRequest]:
    """Revokes a key, after which web processes close its sockets. It may be repeated, to abort its requests later."""
    gate.lock_exclusive()
    changed = ApiKey.objects.filter(pk=key.pk, revoked_at=None).update(revoked_at=timezone.now()) > 0
    cause = AbortCause(Request.Reason.REQUESTED, actor, audit.new_id())
    stopped = transitions.abort(Request.objects.filter(key=key), cause) if abort else []
    result = {"changed": changed} | audit.stopped_result(stopped)
    audit.record(actor, audit.Action.KEY_REVOKE, _selector(key) | {"abort": abort}, result, cause.audit_id)
    return stopped


def save_user(user: User, param: str) -> User:
    """Validates and saves a user. An error names `param`, the field or variable that the user's name came from."""
    try:
        user.full_clean()
    except ValidationError as error:
        message = f"`{param}`: {quoted(user.username)} cannot be a user's name. {' '.join(error.messages)}"
        raise ApiError("invalid_value", message, param) from None
    user.save()
    return user


def _selector(key: ApiKey) -> dict[str, Any]:
    return {"key": key.public_id, "user": key.user.get_username()}


def _to_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.isoformat() if isinstance(value, datetime) else value for name, value in values.items()}
