"""Creating, changing and revoking keys."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Min, QuerySet
from django.utils import timezone

from requests_app.auth import callers, keys
from requests_app.auth.callers import Actor
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.lifecycle import gate
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import ApiKey, Batch, IdempotencyKey, Membership, Request, Team
from requests_app.models.requests import RequestQuerySet
from requests_app.models.teams import LIMITS
from requests_app.operations import aborting, audit
from requests_app.reporting.models import with_known_models


@transaction.atomic(savepoint=False)
def create(username: str, values: Mapping[str, Any], actor: Actor, operator: bool = False) -> tuple[ApiKey, str]:
    """Returns a new key and its secret. `values` has its name, expiry, team and limits. A new user gets no password."""
    known, team = User.objects.filter(username=username).first(), values.get("team")
    values = with_known_models(values, team and team.models)
    if team:
        values = {"min_priority": max(0, team.min_priority or 0)} | dict(values)
        _require_no_new_priority(team, values, actor)
        _require_may_join(team, known, username, actor)
        _require_within(team, values)
    user = known or new_user(username, "user")
    if not user.is_active:
        raise invalid("user", f"is {user}, who is disabled, so a key would not work. Enable them in the admin")
    # Whoever makes a key can use it, so they must already have all of its user's permissions. A team's key has none.
    if actor.user and not team and not actor.user.has_perms(user.get_all_permissions()):
        message = f"{user} has permissions that you lack, so you may not make a key for them."
        raise ApiError("permission_denied", message, "user")
    if operator:
        callers.make_operator(user)
    if team:
        Membership.objects.get_or_create(team=team, user=user)
    if latest := _latest_expiry(actor):
        wanted: Any = values.get("expires_at")
        values = {**values, "expires_at": _checked_expiry(wanted or latest, latest)}
    key, secret = keys.issue(user, makers=sorted(_makers(actor) - {user.pk}) or None, **values)
    audit_creation(key, {**values, "new_user": not known} | ({"made_operator": True} if operator else {}), actor)
    return key, secret


def audit_creation(key: ApiKey, values: Mapping[str, Any], actor: Actor) -> None:
    audit.record(actor, audit.Action.KEY_CREATE, _selector(key), audit.as_json(values))


@transaction.atomic(savepoint=False)
def change(key: ApiKey, values: Mapping[str, Any], actor: Actor) -> list[str]:
    """Returns the fields that changed."""
    row = ApiKey.objects.filter(pk=key.pk)
    stored = row.select_for_update(no_key=True).get()
    values = with_known_models(values, stored.models)
    before = {name: getattr(stored, name) for name in values}
    if changed := {name: value for name, value in values.items() if value != before[name]}:
        team = changed.get("team", stored.team)
        if "team" in changed:
            _require_may_move(stored, actor)
            _move_retries(stored, changed["team"])
        if "expires_at" in changed and stored.expires_at and (latest := _latest_expiry(actor)):
            _checked_expiry(changed["expires_at"], max(latest, stored.expires_at))
        if team:
            moved = {name: value for name in LIMITS if "team" in changed and (value := getattr(stored, name))}
            _require_within(team, moved | changed)
            _require_no_new_priority(team, changed, actor)
            Membership.objects.get_or_create(team=team, user=stored.user)
        row.update(**changed)
        result = {"before": audit.as_json({name: before[name] for name in changed}), "after": audit.as_json(changed)}
        audit.record(actor, audit.Action.KEY_CHANGE, _selector(key), result)
    return list(changed)


@transaction.atomic(savepoint=False)
def revoke(
    key: ApiKey, abort: bool, actor: Actor, among: tuple[RequestQuerySet, QuerySet[Batch]] | None = None
) -> aborting.Outcome:
    """Revokes a key, after which web processes close its sockets. It may be repeated, to abort its requests later.

    With `among`, only those of the key's requests and batches are stopped.
    """
    gate.lock_exclusive()
    changed = ApiKey.objects.filter(pk=key.pk, revoked_at=None).update(revoked_at=timezone.now()) > 0
    cause = AbortCause(Request.Reason.REQUESTED, actor, audit.new_id())
    outcome = aborting.Outcome([])
    if abort:
        requests, batches = among or (Request.objects.all(), Batch.objects.all())
        outcome = aborting.stop_with_batches(requests.filter(key=key), batches.filter(key=key), cause)
    result = {"changed": changed} | aborting.audit_result(outcome)
    audit.record(actor, audit.Action.KEY_REVOKE, _selector(key) | {"abort": abort}, result, cause.audit_id)
    return outcome


def new_user(username: str, param: str) -> User:
    return save_user(User(username=username, password=make_password(None)), param)


def save_user(user: User, param: str) -> User:
    """Validates and saves a user. An error names `param`, the field or variable that the user's name came from."""
    try:
        user.full_clean()
    except ValidationError as error:
        message = f"`{param}`: {quoted(user.username)} cannot be a user's name. {' '.join(error.messages)}"
        raise ApiError("invalid_value", message, param) from None
    user.save()
    return user


def _makers(actor: Actor) -> set[int]:
    """Everyone who may be behind this actor. The shell is nobody."""
    return {actor.user.pk, *((actor.key and actor.key.makers) or ())} if actor.user else set()


def _latest_expiry(actor: Actor) -> datetime | None:
    """Reins is not told when someone leaves the identity provider, so their keys last only so long after a sign-in."""
    signed_on = User.objects.filter(pk__in=_makers(actor), identities__isnull=False, is_superuser=False)
    last_login = signed_on.aggregate(at=Min("last_login"))["at"]
    return last_login and last_login + timedelta(settings.REINS_OWN_KEY_DAYS, settings.REINS_OIDC_SESSION_SECONDS)


def _checked_expiry(wanted: datetime | None, latest: datetime) -> datetime:
    if wanted is None or wanted > latest or latest <= timezone.now():
        rule = f"a key lasts at most {settings.REINS_OWN_KEY_DAYS} days from its maker's last single sign-on"
        cure = "Sign in again, or use `reins createkey`"
        raise invalid("expires_at", f"cannot be later than {latest:%Y-%m-%d %H:%M} UTC, because {rule}. {cure}")
    return wanted


def _move_retries(key: ApiKey, team: Team) -> None:
    """A team's idempotency keys are apart from its members' own, and a retry must still find its call after a move."""
    personal = IdempotencyKey.objects.filter(user=key.user_id, api_key=key, team=0)
    taken = IdempotencyKey.objects.filter(user=key.user_id, team=team.pk).values("key")
    personal.exclude(key__in=taken).update(team=team.pk)


def _require_may_join(team: Team, user: User | None, username: str, actor: Actor) -> None:
    """An operator's new key makes its user a member. Anyone else can make keys only for those who are members."""
    # The lock keeps a key from being made while its user is being removed from the team.
    list(Team.objects.filter(pk=team.pk).select_for_update(no_key=True).values_list("pk"))
    if actor.caller and not actor.caller.can("add_apikey") and not team.memberships.filter(user=user).exists():
        raise ApiError("permission_denied", f"{quoted(username)} is not a member of {team}. Add them first.", "user")


def _require_may_move(key: ApiKey, actor: Actor) -> None:
    """A key that leaves its team gains its user's permissions, and whoever made it may still have its secret."""
    if actor.caller:
        actor.caller.require("change_apikey")
    if key.team_id:
        raise invalid("team", f"is {key.team} for good. Revoke this key, and make another")


def _require_no_new_priority(team: Team, values: Mapping[str, Any], actor: Actor) -> None:
    """Jumping the queue is a right that an operator gives. A team's admins have it only if the team does."""
    is_operator = not actor.caller or actor.caller.can("change_apikey") or actor.caller.can("add_apikey")
    wanted = values.get("min_priority", 0)
    if not is_operator and team.min_priority is None and (wanted is None or wanted < 0):
        raise invalid("min_priority", f"must be 0 or more, since the team {team} has no right to jump the queue")


def _require_within(team: Team, values: Mapping[str, Any]) -> None:
    """A key cannot be given more than its team has. Where it has no limit of its own, the team's still applies."""
    for name in LIMITS:
        wanted, most = values.get(name), getattr(team, name)
        if wanted is None or most is None:
            continue
        if name == "models":
            if others := [model for model in wanted if model not in most]:
                raise invalid(name, f"has {quoted(others[0])}, which the team {team} may not call")
        elif wanted < most if name == "min_priority" else wanted > most:
            raise invalid(name, f"is {wanted}, which is more than the team {team} has. Its own is {most}")


def _selector(key: ApiKey) -> dict[str, Any]:
    return {"key": key.public_id, "user": key.user.get_username()} | ({"team": key.team.name} if key.team else {})
