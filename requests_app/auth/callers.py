"""Who is calling, and which requests they may see and stop."""

from dataclasses import dataclass
from typing import Any

from django.apps import AppConfig
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Group, Permission, User

from requests_app.auth import keys
from requests_app.core.errors import ApiError, texts_blanked
from requests_app.models import ApiKey, BrowserToken, Request
from requests_app.models.requests import RequestQuerySet

OPERATORS = "Operators"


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
        if secret.startswith(keys.TOKEN_PREFIX):
            if (token := keys.find_token(secret)) is None:
                raise invalid_key("browser token")
            caller = cls(token.user, token.key, token)
        elif key := keys.find(secret):
            caller = cls(key.user, key)
        else:
            raise invalid_key()
        if caller.key:
            keys.note_use(caller.key)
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
