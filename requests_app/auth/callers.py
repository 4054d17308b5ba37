"""Who is calling, and which requests they may see and stop."""

import hashlib
import time
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Group, Permission, User
from django.db import connection
from django.db.models import Q, QuerySet
from django.utils import timezone

from requests_app.auth.makers import Makers
from requests_app.core import shared_reads, statements
from requests_app.core.errors import ApiError, texts_blanked
from requests_app.core.writer import writer
from requests_app.models import ApiKey, Batch, BrowserToken, Identity, Membership, Request, Team
from requests_app.models.requests import RequestQuerySet
from requests_app.models.teams import LIMITS

OPERATORS = "Operators"
TOKEN_PREFIX = "reinstoken_"
USE_PRECISION_SECONDS = 60
MOST_PARTS = 20  # An admin of more teams than this gets one query for all of them, in place of one for each.

_KEY_FIELDS = [
    each for each in ApiKey._meta.concrete_fields if each.name in ("id", "public_id", "user", "team", "makers", *LIMITS)
]
_TEAM_FIELDS = [each for each in Team._meta.concrete_fields if each.name in ("id", "name", *LIMITS)]
_WORKING_KEYS = statements.Select(
    [
        *("digest", "is_superuser", "username"),
        *(f"api_key.{each.column}" for each in _KEY_FIELDS),
        *(f"team.{each.column}" for each in _TEAM_FIELDS),
    ],
    f"""FROM {ApiKey._meta.db_table} AS api_key JOIN auth_user ON auth_user.id = user_id
    LEFT JOIN {Team._meta.db_table} AS team ON team.id = team_id
    WHERE {statements.among("digest", "text")}
    AND revoked_at IS NULL AND is_active AND (expires_at IS NULL OR expires_at > %s)
    AND NOT EXISTS (SELECT 1 FROM {Identity._meta.db_table} WHERE user_id = auth_user.id AND refused_at IS NOT NULL)""",
)
_ADMINISTERED = f"""
    SELECT team.id, name FROM {Membership._meta.db_table} JOIN {Team._meta.db_table} AS team ON team.id = team_id
    WHERE user_id = %s AND is_admin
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
    caller: "Caller | None" = None  # None in the shell, where anything is allowed


@dataclass(frozen=True)
class AbortScope:
    """The requests that someone may abort by id or by selector, and those among which their labels are looked up."""

    requests: RequestQuerySet
    labelled: RequestQuerySet
    batches: QuerySet[Batch] = field(default_factory=Batch.objects.all)


@dataclass(frozen=True)
class Caller:
    user: User
    key: ApiKey | None = None  # None for a staff login, and for a local call
    token: BrowserToken | None = None  # it has its key's quotas, and none of its user's permissions
    may_generate: bool = True  # false for the login of a team's admin, whose calls would escape the team's limits
    is_local: bool = False  # whether it is REINS_LOCAL_USER, calling with no key

    @classmethod
    def with_login(cls, user: Any) -> "Caller | None":
        """The caller for a session's user. None unless they may use the console, as staff and team admins may."""
        if not (isinstance(user, User) and user.is_active):
            return None
        caller = cls(user, may_generate=user.is_staff)
        return caller if user.is_staff or caller.teams else None

    @classmethod
    def with_key(cls, secret: str) -> "Caller":
        if secret.startswith(TOKEN_PREFIX):
            if (token := shared_reads.shared(_find_token, secret)) is None:
                raise invalid_key("browser token")
            caller = cls(token.user, token.key, token)
        elif key := _find_key(secret):
            caller = cls(key.user, key)
        else:
            raise invalid_key()
        if caller.key:
            _record_use(caller.key)
        return caller

    @classmethod
    def local(cls) -> "Caller":
        if (user := shared_reads.shared(_find_local_user)) is None:
            message = "The user that REINS_LOCAL_USER names is disabled, suspended or erased. Send an API key."
            raise ApiError("invalid_api_key", message)
        return cls(user, is_local=True)

    def can(self, permission: str) -> bool:
        """A team's key has no permissions, since the team's admins can make one for any member."""
        is_limited = self.token or self.team_id or not self.may_generate
        return not is_limited and self.user.has_perm(f"requests_app.{permission}") and self._makers.can(permission)

    @cached_property
    def _makers(self) -> Makers:
        return Makers((self.key and self.key.makers) or ())

    @property
    def sees_only_its_key(self) -> bool:
        """Whether someone may know the key's secret who may not read the rest of its user's work."""
        return not self._makers.may_read_everything

    def can_in(self, team: int | None, permission: str) -> bool:
        """Whether the caller has the permission, or is an admin of this team."""
        return self.can(permission) or team in self.teams

    def can_somewhere(self, permission: str) -> bool:
        return self.can(permission) or bool(self.teams)

    @property
    def team_id(self) -> int | None:
        return self.key.team_id if self.key else None

    @property
    def team(self) -> Team | None:
        return self.key.team if self.key and self.key.team_id else None

    @property
    def limited(self) -> list[ApiKey | Team]:
        """The key and the team whose limits apply to the caller."""
        return [each for each in (self.key, self.team) if each]

    def require_generation(self) -> None:
        if not self.may_generate:
            raise ApiError("permission_denied", "This login cannot call models. Use one of your team's keys.")

    @cached_property
    def teams(self) -> dict[int, str]:
        """The names of the teams that the caller is an admin of, by primary key."""
        if self.token:
            return {}
        with connection.cursor() as cursor:
            cursor.execute(_ADMINISTERED, [self.user.pk])
            teams = {pk: name for pk, name in cursor.fetchall() if self.team_id in (None, pk)}
        return {pk: teams[pk] for pk in self._makers.may_manage(teams)}

    def require(self, permission: str) -> None:
        if not self.can(permission):
            raise ApiError("permission_denied", f"This is for operators: it needs the permission `{permission}`.")

    def as_actor(self, note: str = "", via: str | None = None) -> Actor:
        via = via or (Request.Via.API if self.key or self.token or self.is_local else Request.Via.ADMIN)
        return Actor(
            self.user.get_username(), via, note, self.user, self.key, self.can_somewhere("abort_request"), self
        )

    def scope(self) -> Q:
        """The filter for what is the caller's own, in any table that has a `user`, a `key` and a `team`."""
        return reduce(or_, self._own_parts())

    def _own_parts(self) -> list[Q]:
        if self.sees_only_its_key:
            parts = [Q(key=self.key)]
        elif self.team_id:  # A key that was moved into its team keeps what it had done before.
            parts = [Q(key=self.key) & ~Q(team_id=self.team_id), Q(user_id=self.user.pk, team_id=self.team_id)]
        else:
            parts = [Q(user_id=self.user.pk)]
        return [part & Q(end_user=self.token.end_user) for part in parts] if self.token else parts

    def reach(self, permission: str) -> list[Q]:
        """Filters that do not overlap, for the rows that the caller may use a permission on.

        Those are all rows for an operator. For others they are their own, and those of the teams that they are an admin
        of. A sorted list should query each part and merge, since one query for all of them could not follow an index.
        A part that excludes another's rows comes before it, which `RequestFilters.parts` relies on.
        """
        if self.can(permission):
            return [Q()]
        if not self.teams:
            return self._own_parts()
        in_teams = Q(team_id__in=tuple(self.teams))
        own = Q(key=self.key) if self.team_id else self.scope()
        teams = [in_teams] if len(self.teams) > MOST_PARTS else [Q(team_id=team) for team in self.teams]
        return [own & ~in_teams, *teams]

    def within(self, permission: str) -> Q:
        """All of `reach` as one filter."""
        return reduce(or_, self.reach(permission))

    def own(self) -> RequestQuerySet:
        return Request.objects.filter(self.scope())

    def visible(self) -> RequestQuerySet:
        return Request.objects.filter(self.within("view_request"))

    def batches(self, permission: str) -> QuerySet[Batch]:
        return Batch.objects.none() if self.token else Batch.objects.filter(self.within(permission))

    def keys(self, permission: str) -> QuerySet[ApiKey]:
        """All keys for an operator, and their teams' keys for a team's admin. Anyone else is refused."""
        if not self.teams:
            self.require(permission)
        return ApiKey.objects.all() if self.can(permission) else ApiKey.objects.filter(team__in=self.teams)

    def require_no_token(self) -> None:
        if self.token:
            raise ApiError("permission_denied", "A browser token cannot be used here. Use an API key.")

    def abort_scope(self) -> AbortScope:
        within = self.within("abort_request")
        return AbortScope(Request.objects.filter(within), self.own(), self.batches("abort_request"))

    def may_read(self, user: int, key: int | None) -> bool:
        """Whether the caller may read the texts of something that they can see, which has this user and this key."""
        is_own = user == self.user.pk and ((self.key and self.key.pk == key) or not self.sees_only_its_key)
        return is_own or self.can("view_text")

    def require_texts(self, request: Request) -> None:
        if not self.may_read(request.user_id, request.key_id):
            self.require("view_text")
        if request.blanked_at:
            raise texts_blanked(request.public_id)


def invalid_key(kind: str = "API key") -> ApiError:
    return ApiError(
        "invalid_api_key", f"The {kind} is unknown, expired or revoked, or its user is disabled or suspended."
    )


def no_credentials(more: str = "") -> ApiError:
    return ApiError("invalid_api_key", f"Send an API key, as the header `Authorization: Bearer KEY`.{more}")


def make_operator(user: User) -> None:
    group, was_deleted = Group.objects.get_or_create(name=OPERATORS)
    if was_deleted:
        group.permissions.set(Permission.objects.filter(content_type__app_label=Request._meta.app_label))
    user.groups.add(group)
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
    """The first call of a batch reads the keys of all."""
    batch = shared_reads.current.get()
    secrets = batch.credentials if batch and secret in batch.credentials else frozenset([secret])
    return shared_reads.shared(_find_keys, secrets).get(secret)


def _find_keys(secrets: frozenset[str]) -> dict[str, ApiKey]:
    """Those that work, by their secrets. A key, its user and its team load their other fields when asked for them."""
    by_digest, keys = {digest(each): each for each in secrets}, {}
    rows = _WORKING_KEYS.run(statements.listed(list(by_digest)), statements.stored_time(timezone.now()))
    for found, is_superuser, name, *values in rows:
        key = keys[by_digest[found]] = _instance(ApiKey, _KEY_FIELDS, values[: len(_KEY_FIELDS)])
        known = {"id": key.user_id, "is_superuser": bool(is_superuser), "username": name, "is_active": True}
        team = key.team_id and _instance(Team, _TEAM_FIELDS, values[len(_KEY_FIELDS) :])
        key._state.fields_cache.update(user=statements.instance(User, known), team=team)
    return keys


def _find_local_user() -> User | None:
    working = User.objects.filter(is_active=True).exclude(pk__in=Identity.objects.refused().values("user"))
    return working.filter(username=settings.REINS_LOCAL_USER).first()


def _instance(model: Any, fields: list[Any], stored: list[Any]) -> Any:
    values = {
        each.attname: each.from_db_value(value) if value is not None and hasattr(each, "from_db_value") else value
        for each, value in zip(fields, stored, strict=True)
    }
    return statements.instance(model, values)


def _record_use(key: ApiKey) -> None:
    """Update `last_used_at` now and then. It does not wait for the write, and ignores a failure."""
    now = time.monotonic()
    if key.pk not in _recorded_at or now - _recorded_at[key.pk] > USE_PRECISION_SECONDS:
        _recorded_at[key.pk] = now
        writer.submit(lambda: ApiKey.objects.filter(pk=key.pk).update(last_used_at=timezone.now()))


def _find_token(secret: str) -> BrowserToken | None:
    is_staff = Q(user__is_active=True, user__is_staff=True) & ~Q(user__in=Identity.objects.refused().values("user"))
    has_working_issuer = (Q(key=None) & is_staff) | Q(key__in=ApiKey.objects.working())
    tokens = BrowserToken.objects.filter(has_working_issuer, digest=digest(secret), expires_at__gt=timezone.now())
    return tokens.select_related("user", "key").first()


def digest(secret: str) -> str:
    """A secret is long and random, so a plain hash protects it, and can be looked up."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
