"""Which requests an abort is for. An empty value is an error, so that a mistake never selects every request."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.contrib.auth.models import User

from requests_app.core import database
from requests_app.core.errors import ApiError, invalid
from requests_app.models import ApiKey, ModelRevision
from requests_app.models.requests import RequestQuerySet
from requests_app.reporting.models import model_states

LOOKUPS = {
    "user": "user__username",
    "key": "key__public_id",
    **{name: name for name in ("end_user", "model", "session")},
}
CONDITIONS = (*LOOKUPS, "older_than")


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
        wanted = self.to_json() | ({"model": _unaliased(self.model)} if self.model else {})
        requests = requests.filter(**{LOOKUPS[name]: value for name, value in wanted.items() if name in LOOKUPS})
        if self.older_than is not None:
            requests = requests.filter(created_at__lte=database.now() - timedelta(seconds=self.older_than))
        return requests

    def unknown_names(self, only_user: int | None = None) -> dict[str, str]:
        """The user, key or model that it names and that does not exist, as after a typing mistake.

        With `only_user`, other users and their keys count as unknown, so that nobody learns their names by trying.
        """
        users = User.objects.filter(pk=only_user) if only_user else User.objects.all()
        named = {
            "user": lambda name: users.filter(username=name),
            "key": lambda name: ApiKey.objects.filter(public_id=name, user__in=users),
            "model": lambda name: ModelRevision.objects.filter(name=_unaliased(name)),
        }
        given = {field: name for field in named if (name := getattr(self, field)) is not None}
        return {field: name for field, name in given.items() if not named[field](name).exists()}

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not False and value not in (None, [])}


def _unaliased(model: str) -> str:
    """A record has its model's own name, whichever alias it was called by."""
    states = {name: each for name, each in model_states().items() if each.state != "stopped"}
    return next((name for name, each in states.items() if model in (each.aliases or ()) and model not in states), model)
