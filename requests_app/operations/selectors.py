"""Which requests an abort is for. An empty value is an error, so that a mistake never selects every request."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Q, QuerySet

from requests_app.auth.callers import Caller
from requests_app.core import database
from requests_app.core.errors import ApiError, invalid
from requests_app.lifecycle import versions
from requests_app.models import ApiKey, Batch, Team
from requests_app.models.requests import RequestQuerySet
from requests_app.reporting.models import ModelNames

LOOKUPS = {
    "user": "user__username",
    "key": "key__public_id",
    "team": "team__name",
    "batch": "batch__public_id",
    **{name: name for name in ("end_user", "model", "session", "conversation")},
}
_BATCH_LOOKUPS = {name: LOOKUPS[name] for name in ("user", "key", "team", "model")} | {"batch": "public_id"}
CONDITIONS = (*LOOKUPS, "older_than", "weight_version")


@dataclass(frozen=True)
class Selector:
    """A request must match every field that is given. A field that is None was not given."""

    req_ids: list[str] | None = None
    stop_all: bool = False
    user: str | None = None
    key: str | None = None
    end_user: str | None = None
    model: str | None = None
    older_than: float | None = None
    session: str | None = None
    conversation: str | None = None
    batch: str | None = None
    team: str | None = None
    weight_version: str | None = None

    def __post_init__(self) -> None:
        conditions = [name for name in CONDITIONS if getattr(self, name) is not None]
        for name in conditions:
            if getattr(self, name) == "":
                raise invalid(name, "is empty. Name one, or leave it out")
        if self.stop_all and (self.req_ids or conditions):
            raise invalid("stop_all", f"cannot be true when `{(conditions or ['req_ids'])[0]}` selects requests")
        if self.req_ids == [] and conditions:
            raise invalid("req_ids", "is empty. Name requests in it, or leave it out")
        if not (self.stop_all or self.req_ids or conditions):
            message = f"Name requests in `req_ids`, select them by {', '.join(CONDITIONS)}, or send `stop_all: true`."
            raise ApiError("missing_field", message, "req_ids")
        if self.to_json() == {"older_than": 0}:
            raise invalid("older_than", "of 0 alone would select every request. Send `stop_all: true` for that")

    def narrow(self, requests: RequestQuerySet) -> RequestQuerySet:
        """Filters the requests by every field except `req_ids`."""
        wanted = self.to_json() | ({"model": ModelNames().full(self.model)} if self.model else {})
        requests = requests.filter(**{LOOKUPS[name]: value for name, value in wanted.items() if name in LOOKUPS})
        if self.older_than is not None:
            requests = requests.filter(created_at__lte=database.now() - timedelta(seconds=self.older_than))
        return requests.filter(versions.has_token_from(self.weight_version)) if self.weight_version else requests

    def whole_batches(self, batches: QuerySet[Batch]) -> QuerySet[Batch]:
        """The batches of which it selects every line, even those that have no request yet."""
        wanted = self.to_json() | ({"model": ModelNames().full(self.model)} if self.model else {})
        if wanted.keys() - {*_BATCH_LOOKUPS, "stop_all", "older_than"}:
            return batches.none()
        batches = batches.filter(**{lookup: wanted[name] for name, lookup in _BATCH_LOOKUPS.items() if name in wanted})
        if self.older_than is not None:
            batches = batches.filter(created_at__lte=database.now() - timedelta(seconds=self.older_than))
        return batches

    def unknown_names(self, caller: Caller | None = None) -> dict[str, str]:
        """The user, key, team, batch or model that it names and that does not exist, as after a typing mistake.

        What is beyond the caller's reach counts as unknown, so that nobody learns names by trying.
        """
        users, keys, teams, batches = User.objects.all(), ApiKey.objects.all(), Team.objects.all(), Batch.objects.all()
        if caller and not caller.can("abort_request"):
            users = users.filter(Q(pk=caller.user.pk) | Q(memberships__team__in=caller.teams))
            keys = keys.filter(Q(user=caller.user) | Q(team__in=caller.teams))
            teams, batches = teams.filter(memberships__user=caller.user), caller.abort_scope().batches
        named = {
            "user": lambda name: users.filter(username=name),
            "key": lambda name: keys.filter(public_id=name),
            "team": lambda name: teams.filter(name=name),
            "batch": lambda name: batches.filter(public_id=name),
        }
        given = {field: name for field in named if (name := getattr(self, field)) is not None}
        unknown = {field: name for field, name in given.items() if not named[field](name).exists()}
        return unknown | ({"model": self.model} if self.model and not ModelNames().meanings(self.model) else {})

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not False and value not in (None, [])}
