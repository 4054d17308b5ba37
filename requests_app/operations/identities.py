"""Ties people at the identity provider to users, and keeps their groups as the provider says."""

import hashlib
import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import Any

from django.conf import settings
from django.contrib.auth.models import Group, Permission, User
from django.db import connection, transaction
from django.utils import timezone

from requests_app.auth import throttle
from requests_app.auth.callers import Actor
from requests_app.core import database
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.models import Identity, Request
from requests_app.operations import accounts, audit, key_changes

SUBJECT_LENGTH = 255  # the most that OpenID Connect allows
NAME_LENGTH = 140  # Django allows 150, and a name that is taken gets a suffix

_LOCK = zlib.crc32(b"reins identities")


@dataclass(frozen=True)
class Person:
    """What the provider says about someone who has signed in there."""

    subject: str
    name: str  # only a suggestion, for a new user
    groups: frozenset[str]

    @property
    def is_allowed(self) -> bool:
        return not settings.REINS_OIDC_ALLOWED_GROUPS or not self.groups.isdisjoint(settings.REINS_OIDC_ALLOWED_GROUPS)


@transaction.atomic(savepoint=False)
def sign_in(person: Person) -> User | None:
    """Returns the person's user, who is created if new.

    Whoever is not allowed gets None. They lose their groups and sessions, and are suspended until they are let in.
    """
    require_subject(person.subject)
    _lock()
    identity = _find(person.subject)
    if not (identity or person.is_allowed):
        return None
    wanted = _groups_for(person.groups) if person.is_allowed else []
    result: dict[str, Any] = {}
    if identity is None:
        user = key_changes.new_user(_free_name(person), settings.REINS_OIDC_USERNAME_CLAIM)
        identity = Identity.objects.create(user=user, issuer=settings.REINS_OIDC_ISSUER, subject=person.subject)
        result["created"] = True
    user, mapped = identity.user, [name for names in settings.REINS_OIDC_GROUPS.values() for name in names]
    if result := result | _set_groups(identity, wanted, mapped) | _set_standing(identity, person.is_allowed):
        actor = Actor(user.get_username(), Request.Via.ADMIN, user=user)
        audit.record(actor, audit.Action.SIGN_IN, {"user": user.get_username()}, result)
    return user if person.is_allowed else None


@transaction.atomic(savepoint=False)
def link(user: User, subject: str, actor: Actor) -> Identity:
    """Lets a subject sign in as an existing user. If it has signed in as another user so far, it leaves that one."""
    if not settings.REINS_OIDC_ISSUER:
        raise invalid("REINS_OIDC_ISSUER", "is not set, so there is no provider whose subject this could be")
    require_subject(subject)
    _lock()
    if (before := _find(subject)) and before.user == user:
        return before
    if user.identities.filter(issuer=settings.REINS_OIDC_ISSUER).exists():
        raise invalid("user", f"is {user}, who is linked to another subject. Remove that link first")
    if before:
        unlink(before, actor)
    identity = Identity.objects.create(user=user, issuer=settings.REINS_OIDC_ISSUER, subject=subject)
    audit.record(actor, audit.Action.ACCOUNT_CHANGE, {"user": user.get_username()}, {"linked": identity.issuer})
    return identity


@transaction.atomic(savepoint=False)
def unlink(identity: Identity, actor: Actor) -> None:
    """Also takes away the groups that the identity gave."""
    _lock()
    if current := Identity.objects.filter(pk=identity.pk).first():
        if not current.user.has_usable_password():
            accounts.require_another_superuser(current.user)
        result = {"unlinked": current.issuer} | _remove(current)
        audit.record(actor, audit.Action.ACCOUNT_CHANGE, {"user": current.user.get_username()}, result)


@transaction.atomic(savepoint=False)
def unlock(user: User, actor: Actor) -> int:
    """Forgets the failed sign-ins for the user's name, and returns how many there were."""
    forgotten = throttle.forget(user)
    audit.record(actor, audit.Action.ACCOUNT_CHANGE, {"user": user.get_username()}, {"unlocked": forgotten})
    return forgotten


@transaction.atomic(savepoint=False)
def forget(user: User) -> None:
    """Removes the user's identities and failed sign-ins, for an erasure. It leaves no audit entry of its own."""
    _lock()
    for identity in Identity.objects.filter(user=user):
        _remove(identity)
    throttle.forget(user)


def require_subject(subject: str) -> None:
    if not (0 < len(subject) <= SUBJECT_LENGTH and subject.isprintable()):
        raise invalid("subject", f"must have 1 to {SUBJECT_LENGTH} printable characters")


def _lock() -> None:
    """Changes of identities take turns, so that two sign-ins at one moment neither make two users nor share a name."""
    if database.is_postgresql():
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])


def _find(subject: str) -> Identity | None:
    return Identity.objects.filter(issuer=settings.REINS_OIDC_ISSUER, subject=subject).select_related("user").first()


def _remove(identity: Identity) -> dict[str, Any]:
    changes, user = _set_groups(identity, []), identity.user
    identity.delete()
    _end_sessions(user)
    return changes


def _set_standing(identity: Identity, is_allowed: bool) -> dict[str, Any]:
    now, row = timezone.now(), Identity.objects.filter(pk=identity.pk)
    if is_allowed:
        row.update(expires_at=now + timedelta(seconds=settings.REINS_OIDC_SESSION_SECONDS), refused_at=None)
    else:
        row.update(expires_at=now, refused_at=identity.refused_at or now)
        _end_sessions(identity.user)
    return {"suspended": not is_allowed} if is_allowed == bool(identity.refused_at) else {}


def _end_sessions(user: User) -> None:
    if not user.has_usable_password():
        user.set_unusable_password()  # The new value is random, and a session ends when its user's password changes.
        user.save(update_fields=["password"])


def _free_name(person: Person) -> str:
    """A name that is taken gets a suffix. It never leads to the user who has it, whom anyone may have created."""
    name = base = re.sub(r"[^\w.@+-]+", "_", User.normalize_username(person.name[:1000]))[:NAME_LENGTH] or "user"
    attempts = count()
    while User.objects.filter(username__iexact=name).exists():
        name = f"{base}-{hashlib.sha256(f'{next(attempts)} {person.subject}'.encode()).hexdigest()[:6]}"
    return name


def _groups_for(values: Collection[str]) -> list[Group]:
    names = {name for value in values for name in settings.REINS_OIDC_GROUPS.get(value, ())}
    groups = list(Group.objects.filter(name__in=names))
    if missing := min(names - {group.name for group in groups}, default=None):
        message = (
            f"REINS_OIDC_GROUPS names the group {quoted(missing)}, which does not exist. Ask an operator to add it."
        )
        raise ApiError("internal_error", message)
    return groups


def _set_groups(identity: Identity, wanted: list[Group], mapped: Collection[str] = ()) -> dict[str, Any]:
    """Of the `mapped` groups and those from the last sign-in, the user keeps only the `wanted`. Returns the changes."""
    user = identity.user
    held = list(user.groups.all())
    added = [group for group in wanted if group not in held]
    removed = [g for g in held if g not in wanted and (g.name in mapped or g.pk in (identity.groups or ()))]
    user.groups.add(*added)
    user.groups.remove(*removed)
    Identity.objects.filter(pk=identity.pk).update(groups=sorted(group.pk for group in wanted))
    listed = {"groups_added": added, "groups_removed": removed}
    changes: dict[str, Any] = {what: sorted(g.name for g in groups) for what, groups in listed.items() if groups}

    # Permissions are of use in the console only to staff, and staff without any could still generate without a key.
    is_staff = user.is_staff
    if _grant_permissions(wanted):
        is_staff = True
    elif _grant_permissions(removed):
        has_others = user.is_superuser or user.user_permissions.exists() or _grant_permissions(user.groups.all())
        is_staff = is_staff and has_others
    if is_staff != user.is_staff:
        user.is_staff = changes["is_staff"] = is_staff
        user.save(update_fields=["is_staff"])
    return changes


def _grant_permissions(groups: Collection[Group]) -> bool:
    return Permission.objects.filter(group__in=groups).exists()
