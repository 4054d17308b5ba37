"""Query parameters. One that is unknown, repeated or empty is refused: ignoring it would widen the answer."""

from collections.abc import Collection
from datetime import UTC, date, datetime
from typing import Any, Self

import django_filters as filters
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import QueryDict

from requests_app.core import database
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.models import ApiKey, AuditEntry, Request
from requests_app.models.requests import RequestQuerySet
from requests_app.reporting.usage import GROUPS

INDEXED = ("label", "end_user", "abort_reason", "key", "user", "model", "status")  # the likeliest to be rare first
FEW = 50_000


def _within_the_calendar(moment: date) -> None:
    if not 1 < moment.year < 9999:  # converting it to UTC could overflow
        raise ValidationError("Enter a year from 2 to 9998.")


def _known_groups(text: str) -> None:
    groups = text.split(",")
    if not set(groups) <= set(GROUPS) or len(set(groups)) < len(groups):
        raise ValidationError(f"List any of {', '.join(GROUPS)}, each once, with commas between them.")


class NameFilter(filters.CharFilter):
    """Looks the name up first. With the row's number, the database can walk an index in the order of the list."""

    def __init__(self, model: Any, column: str) -> None:
        super().__init__(strip=False)
        self._named, self._column = model, column

    def filter(self, rows: QuerySet[Any], name: str) -> QuerySet[Any]:
        if not name:
            return rows
        found = self._named.objects.filter(**{self._column: name}).values_list("pk", flat=True).first()
        return rows.filter(**{self.field_name: found}) if found else rows.none()


class MomentFilter(filters.IsoDateTimeFilter):
    def __init__(self, lookup: str) -> None:
        super().__init__("created_at", lookup, validators=[_within_the_calendar])

    def filter(self, rows: QuerySet[Any], moment: datetime | None) -> QuerySet[Any]:
        return super().filter(rows, moment and moment.astimezone(UTC))  # PostgreSQL takes no offset past 15:59


class StrictFilters(filters.FilterSet):
    created_after = MomentFilter("gte")
    created_before = MomentFilter("lt")

    @classmethod
    def read(cls, query: QueryDict, rows: QuerySet[Any], others: Collection[str] = ()) -> Self:
        """`others` are the route's parameters that are not filters."""
        for name, values in query.lists():
            if name not in cls.base_filters and name not in others:
                message = f"There is no parameter {quoted(name)}. They are: {', '.join([*cls.base_filters, *others])}."
                raise ApiError("unknown_field", message, name[:120])
            if len(values) > 1:
                raise invalid(name, "may be given only once")
        chosen = cls(query, rows)
        for name, messages in chosen.errors.items():
            raise invalid(name, f"cannot be {quoted(query[name])}: {messages[0][:200].rstrip('.')}")
        for name in query:
            if chosen.form.cleaned_data.get(name, query[name]) in ("", None):
                raise invalid(name, "is empty. Give it a value, or leave it out")
        return chosen

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self.form.cleaned_data.items() if name in self.data}


class GroupFilters(StrictFilters):
    status = filters.ChoiceFilter(choices=Request.Status.choices)
    user = NameFilter(User, "username")
    key = NameFilter(ApiKey, "public_id")
    end_user = filters.CharFilter(strip=False)
    model = filters.CharFilter(strip=False)


class RequestFilters(GroupFilters):
    abort_reason = filters.ChoiceFilter(choices=Request.Reason.choices)
    label = filters.CharFilter(strip=False)

    def filter_queryset(self, visible: RequestQuerySet) -> RequestQuerySet:
        """Each filter has an index. SQLite is told to take that of the one that matches the fewest rows."""
        matching, everyone = super().filter_queryset(visible), Request.objects.all()
        leads = [self.filters[name].filter(everyone, self.given[name]) for name in INDEXED if name in self.given]
        leads += [visible] if visible.query.has_filters() else []
        if len(leads) < 2 or database.is_postgresql():
            return matching
        for name in self.given.keys() & StrictFilters.base_filters.keys():
            leads = [self.filters[name].filter(lead, self.given[name]) for lead in leads]
        return matching.led_by(min(leads, key=lambda lead: lead.values("pk")[:FEW].count()))


class ExportFilters(RequestFilters):
    texts = filters.ChoiceFilter(choices=[("true", "true"), ("false", "false")], method=lambda rows, *given: rows)


class UsageFilters(GroupFilters):
    """These are only read. `usage.report` applies them."""

    day = filters.DateFilter(input_formats=["%Y-%m-%d"], help_text="As 2030-01-31.", validators=[_within_the_calendar])
    month = filters.DateFilter(input_formats=["%Y-%m"], help_text="As 2030-01.", validators=[_within_the_calendar])
    group_by = filters.CharFilter(validators=[_known_groups], help_text=f"Any of {','.join(GROUPS)}.")

    @property
    def groups(self) -> list[str]:
        return self.given["group_by"].split(",") if "group_by" in self.given else []


class KeyFilters(StrictFilters):
    user = NameFilter(User, "username")


class AuditFilters(StrictFilters):
    action = filters.ChoiceFilter(choices=AuditEntry.Action.choices)
    actor = filters.CharFilter(strip=False)
    via = filters.ChoiceFilter(choices=Request.Via.choices)
