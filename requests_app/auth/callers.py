"""Who is calling, and which requests they may see and stop."""

import hashlib
import time
from dataclasses import dataclass
from typing import Any

from django.apps import AppConfig
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Group, Permission, User
from django.db import connection
from django.db.models import Q
from django.utils import timezone

from requests_app.core.errors import ApiError, texts_blanked
from requests_app.core.writer import writer
from requests_app.models import ApiKey, BrowserToken, Request
from requests_app.models.keys import QUOTAS
from requests_app.models.requests import RequestQuerySet

OPERATORS = "Operators"
TOKEN_PREFIX = "reinstoken_"
USE_PRECISION_SECONDS = 60

_FIND_KEY = f"""
    SELECT is_superuser, username, api_key.id, public_id, user_id, {", ".join(QUOTAS)}
    FROM {ApiKey._meta.db_table} AS api_key JOIN auth_user ON auth_user.id = user_id
    WHERE digest = %s AND revoked_at IS NULL AND is_active AND (expires_at IS NULL OR expires_at > %s)
"""
_recorded_at: dict[int, float] = {}  # when this process last recorded a use of each key


@dataclass(frozen=True)
class Actor:
    """Who does something, by which interface (`via`), and why."""

    name: str
    via: str
    note: str = ""
    user: User | None = None
    key: ApiKey | None = None
    is_operator: bool = True  # anyone else acts only on their own requests, which leaves no audit entry


@dataclass(frozen=True)
class AbortScope:
    """The requests that someone may abort by id or by selector, and those among which their labels are looked up."""

    requests: RequestQuerySet
    labelled: RequestQuerySet


@dataclass(frozen=True)
class Caller:
    user: User
    key: ApiKey | None = None  # None for a staff login
    token: BrowserToken | None = None  # it has its key's quotas, and none of its user's permissions

    @classmethod
    def with_key(cls, secret: str) -> "Caller":
        if secret.startswith(TOKEN_PREFIX):
            if (token := _find_token(secret)) is None:
                raise invalid_key("browser token")
            caller = cls(token.user, token.key, token)
        elif key := _find_key(secret):
            caller = cls(key.user, key)
        else:
            raise invalid_key()
        if caller.key:
            _record_use(caller.key)
        return caller

    def can(self, permission: str) -> bool:
        return self.token is None and self.user.has_perm(f"requests_app.{permission}")

    def require(self, permission: str) -> None:
        if not self.can(permission):
            raise ApiError("permission_denied", f"This is for operators: it needs the permission `{permission}`.")

    def as_actor(self, note: str = "", via: str | None = None) -> Actor:
        via = via or (Request.Via.API if self.key or self.token else Request.Via.ADMIN)
        return Actor(self.user.get_username(), via, note, self.user, self.key, self.can("abort_request"))

    def scope(self, unless: str | None = None) -> dict[str, Any]:
        """The filter that limits the caller to their own requests. It is empty if they have the permission `unless`."""
        if unless and self.can(unless):
            return {}
        return {"user_id": self.user.pk} | ({"end_user": self.token.end_user} if self.token else {})

    def own(self) -> RequestQuerySet:
        return Request.objects.filter(**self.scope())

    def visible(self) -> RequestQuerySet:
        return Request.objects.filter(**self.scope(unless="view_request"))

    def abort_scope(self) -> AbortScope:
        return AbortScope(Request.objects.filter(**self.scope(unless="abort_request")), self.own())

    def may_read(self, owner: int) -> bool:
        """Whether the caller may read the texts of a request that they can see, and that belongs to `owner`."""
        return owner == self.user.pk or self.can("view_text")

    def require_texts(self, request: Request) -> None:
        if not self.may_read(request.user_id):
            self.require("view_text")
        if request.blanked_at:
            raise texts_blanked(request.public_id)


def invalid_key(kind: str = "API key") -> ApiError:
    return ApiError("invalid_api_key", f"The {kind} is unknown, expired or revoked, or its user is disabled.")


def no_credentials() -> ApiError:
    return ApiError("invalid_api_key", "Send an API key, as the header `Authorization: Bearer KEY`.")


def make_operator(user: User) -> None:
    user.groups.add(Group.objects.get(name=OPERATORS))
    user.is_staff = True
    user.save(update_fields=["is_staff"])


def create_operators_group(app_config: AppConfig, using: str, apps: Any = None, **signal: Any) -> None:
    """Runs after migrating. Only new permissions are added, so that one that an admin has removed stays removed."""
    if apps is not None and "auth" not in apps.app_configs:
        return
    ours = Permission.objects.using(using).filter(content_type__app_label=app_config.label)
    before = list(ours.values_list("pk", flat=True))
    create_permissions(app_config, using=using, verbosity=0)
    group, created = Group.objects.using(using).get_or_create(name=OPERATORS)
    group.permissions.add(*(ours if created else ours.exclude(pk__in=before)))


def _find_key(secret: str) -> ApiKey | None:
    """Every call does this, so it is plain SQL. The key and its user load their other fields when asked for them."""
    with connection.cursor() as cursor:
        cursor.execute(_FIND_KEY, [digest(secret), connection.ops.adapt_datetimefield_value(timezone.now())])
        if (row := cursor.fetchone()) is None:
            return None
    is_superuser, name, *values = row
    key = ApiKey.from_db(connection.alias, ["id", "public_id", "user_id", *QUOTAS], values)
    known = {"id": key.user_id, "is_superuser": bool(is_superuser), "username": name, "is_active": True}
    key.user = User.from_db(connection.alias, list(known), list(known.values()))
    return key


def _record_use(key: ApiKey) -> None:
    """Update `last_used_at` now and then. It does not wait for the write, and ignores a failure."""
    now = time.monotonic()
    if key.pk not in _recorded_at or now - _recorded_at[key.pk] > USE_PRECISION_SECONDS:
        _recorded_at[key.pk] = now
        writer.submit(lambda: ApiKey.objects.filter(pk=key.pk).update(last_used_at=timezone.now()))


def _find_token(secret: str) -> BrowserToken | None:
    has_working_issuer = Q(key=None, user__is_active=True, user__is_staff=True) | Q(key__in=ApiKey.objects.working())
    tokens = BrowserToken.objects.filter(has_working_issuer, digest=digest(secret), expires_at__gt=timezone.now())
    return tokens.select_related("user", "key").first()


def digest(secret: str) -> str:
    """A secret is long and random, so a plain hash protects it, and can be looked up."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
