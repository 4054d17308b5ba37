"""Who is calling, and which requests they may see and stop."""

from dataclasses import dataclass
from typing import Any

from django.apps import AppConfig
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Group, Permission, User

from requests_app import keys
from requests_app.errors import ApiError
from requests_app.models import ApiKey, Request
from requests_app.models.requests import RequestQuerySet

OPERATORS = "Operators"


@dataclass(frozen=True)
class Caller:
    user: User
    key: ApiKey | None = None  # None: a staff login

    @classmethod
    def with_key(cls, secret: str) -> "Caller":
        key = keys.find(secret)
        if key is None:
            raise ApiError("invalid_api_key", "The API key is unknown or revoked, or its user is disabled.")
        return cls(key.user, key)

    @classmethod
    def from_authorization(cls, header: str) -> "Caller":
        scheme, _, secret = header.strip().partition(" ")
        if scheme.lower() != "bearer" or not secret:
            raise no_credentials()
        return cls.with_key(secret.strip())

    def own(self) -> RequestQuerySet:
        return Request.objects.filter(user=self.user)

    def visible(self) -> RequestQuerySet:
        return self._own_unless("requests_app.view_request")

    def abortable(self) -> RequestQuerySet:
        return self._own_unless("requests_app.abort_request")

    def _own_unless(self, permission: str) -> RequestQuerySet:
        return Request.objects.all() if self.user.has_perm(permission) else self.own()


def no_credentials() -> ApiError:
    return ApiError("invalid_api_key", "Send an API key, as the header `Authorization: Bearer KEY`.")


def make_operator(user: User) -> None:
    user.groups.add(Group.objects.get(name=OPERATORS))
    user.is_staff = True
    user.save(update_fields=["is_staff"])


def create_operators_group(app_config: AppConfig, using: str, apps: Any = None, **signal: Any) -> None:
    """Runs after migrating. The group gets each permission once, so one that an admin takes away stays away."""
    if apps is not None and "auth" not in apps.app_configs:
        return
    ours = Permission.objects.using(using).filter(content_type__app_label=app_config.label)
    before = list(ours.values_list("pk", flat=True))
    create_permissions(app_config, using=using, verbosity=0)
    group, created = Group.objects.using(using).get_or_create(name=OPERATORS)
    group.permissions.add(*(ours if created else ours.exclude(pk__in=before)))
