"""Changing and deleting users and groups. No change may leave the console without a superuser."""

from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.contrib.auth.hashers import UNUSABLE_PASSWORD_PREFIX
from django.contrib.auth.models import Group, User
from django.db import transaction
from django.db.models import PROTECT, Q

from requests_app.auth.callers import Actor
from requests_app.core import database
from requests_app.core.errors import ApiError
from requests_app.models import Identity
from requests_app.operations import audit, key_changes


def record(account: User | Group, result: Mapping[str, Any], actor: Actor) -> None:
    selector = {"user" if isinstance(account, User) else "group": str(account)}
    audit.record(actor, audit.Action.ACCOUNT_CHANGE, selector, result)


def access_rights(account: User | Group) -> dict[str, Any]:
    if isinstance(account, Group):
        return {"permissions": [permission.codename for permission in account.permissions.all()]}
    return {name: getattr(account, name) for name in ("is_active", "is_staff", "is_superuser")} | {
        "groups": [group.name for group in account.groups.all()],
        "permissions": [permission.codename for permission in account.user_permissions.all()],
    }


def create_local_user(actor: Actor) -> None:
    """If REINS_LOCAL_USER names nobody, this makes an ordinary user of that name, with no password."""
    named = User.objects.filter(username=settings.REINS_LOCAL_USER)
    if settings.REINS_LOCAL_USER and not named.exists():
        with transaction.atomic():
            database.advisory_lock("reins local user")  # Several web processes may start together.
            if not named.exists():
                user = key_changes.new_user(settings.REINS_LOCAL_USER, "REINS_LOCAL_USER")
                record(user, access_rights(user) | {"created": True}, actor)


@transaction.atomic
def save_password(user: User, actor: Actor) -> None:
    """Stores the password that `user` has been given, which may be an unusable one. Hashing it first holds no lock."""
    if not user.has_usable_password() and not user.identities.filter(refused_at=None).exists():
        require_another_superuser(user)
    user.save(update_fields=["password"])
    disabled = {} if user.has_usable_password() else {"password_disabled": True}
    record(user, access_rights(user) | {"changed": ["password"]} | disabled, actor)


@transaction.atomic
def delete(account: User | Group, actor: Actor) -> None:
    if isinstance(account, User):
        require_another_superuser(account)
        if kept := kept_for(account):
            raise ApiError("conflict", f"{account} cannot be deleted, because they have {', '.join(kept)}.")
    record(account, {"deleted": True}, actor)
    account.delete()


def kept_for(user: User) -> list[str]:
    """The kinds of rows that must go on naming this user, who therefore cannot be deleted."""
    relations: list[Any] = list(User._meta.get_fields(include_hidden=True))
    tables = {
        str(each.related_model._meta.verbose_name_plural)
        for each in relations
        if getattr(each, "on_delete", None) is PROTECT
        and each.related_model.objects.filter(**{each.field.name: user}).exists()
    }
    return sorted(tables)


def require_another_superuser(user: User) -> None:
    """Call it in the transaction that takes away a user's way into the console, before the change is stored."""
    database.advisory_lock("reins superusers")  # Otherwise two superusers could each remove the other.
    has_password = ~Q(password__startswith=UNUSABLE_PASSWORD_PREFIX)
    able = User.objects.filter(has_password | Q(identities__isnull=False), is_superuser=True, is_staff=True)
    able = able.filter(is_active=True).exclude(pk__in=Identity.objects.refused().values("user"))
    if list(able.values_list("pk", flat=True).distinct()[:2]) == [user.pk]:
        message = f"{user} is the only superuser who can sign in, so nobody could manage users afterwards."
        raise ApiError("conflict", f"{message} Make another superuser first.")
