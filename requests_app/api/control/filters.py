"""Query parameters. One that is unknown, repeated or empty is refused, as ignoring it would match too much."""

from collections.abc import Collection
from datetime import UTC, date, datetime
from typing import Any, Self

import django_filters as filters
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.forms import Form
from django.http import QueryDict

from requests_app.core import database
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.models import ApiKey, AuditEntry, Batch, Request, Team
from requests_app.models.requests import RequestQuerySet
from requests_app.reporting.usage import GROUPS

# Usually the most selective is first.
INDEXED = (
    *("label", "session", "conversation", "end_user", "batch", "abort_reason"),
    *("key", "user", "team", "model", "status"),
)
MOST_COUNTED = 50_000  # of one filter's matches, when the filters are compared


def validate_query(query: QueryDict, form: Form, others: Collection[str] = ()) -> None:
    """Checks a query with the form that is bound to it. `others` are parameters that the route reads by itself."""
    for name, values in query.lists():
        if name not in form.fields and name not in others:
            message = f"There is no parameter {quoted(name)}. They are: {', '.join([*form.fields, *others])}."
            raise ApiError("unknown_field", message, name[:120])
        if len(values) > 1:
            raise invalid(name, "may be given only once")
    for name, messages in form.errors.items():
        raise invalid(name, f"cannot be {quoted(query[name])}: {str(messages[0])[:200].rstrip('.')}")
    for name in query:
        if form.cleaned_data.get(name, query[name]) in ("", None):
            raise invalid(name, "is empty. Give it a value, or leave it out")


def _validate_year(at: date) -> None:
    if not 1 < at.year < 9999:  # Converting any other year to UTC could overflow.
        raise ValidationError("Enter a year from 2 to 9998.")


def _validate_groups(text: str) -> None:
    groups = text.split(",")
    if not set(groups) <= set(GROUPS) or len(set(groups)) < len(groups):
        raise ValidationError(f"List any of {', '.join(GROUPS)}, each once, with commas between them.")


class NameFilter(filters.CharFilter):
    """Filters by a related row's name. It finds the primary key first, as a join could not use the list's index."""

    def __init__(self, model: Any, column: str) -> None:
        super().__init__(strip=False)
        self._named, self._column = model, column

    def filter(self, rows: QuerySet[Any], name: str) -> QuerySet[Any]:
        if not name:
            return rows
        found = self._named.objects.filter(**{self._column: name}).values_list("pk", flat=True).first()
        return rows.filter(**{self.field_name: found}) if found else rows.none()


class CreatedAtFilter(filters.IsoDateTimeFilter):
    def __init__(self, lookup: str) -> None:
        super().__init__("created_at", lookup, validators=[_validate_year])

    def filter(self, rows: QuerySet[Any], at: datetime | None) -> QuerySet[Any]:
        return super().filter(rows, at and at.astimezone(UTC))  # PostgreSQL refuses an offset over 15:59.


class StrictFilters(filters.FilterSet):
    created_after = CreatedAtFilter("gte")
    created_before = CreatedAtFilter("lt")

    @classmethod
    def read(cls, query: QueryDict, rows: QuerySet[Any], others: Collection[str] = ()) -> Self:
        chosen = cls(query, rows)
        validate_query(query, chosen.form, others)
        return chosen

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self.form.cleaned_data.items() if name in self.data}


class GroupFilters(StrictFilters):
    status = filters.ChoiceFilter(choices=Request.Status.choices)
    user = NameFilter(User, "username")
    key = NameFilter(ApiKey, "public_id")
    team = NameFilter(Team, "name")
    end_user = filters.CharFilter(strip=False)
    model = filters.CharFilter(strip=False)


class RequestFilters(GroupFilters):
    abort_reason = filters.ChoiceFilter(choices=Request.Reason.choices)
    label = filters.CharFilter(strip=False)
    session = filters.CharFilter(strip=False)
    conversation = filters.CharFilter(strip=False)
    batch = NameFilter(Batch, "public_id")

    def filter_queryset(self, visible: RequestQuerySet) -> RequestQuerySet:
        """Makes SQLite use the index of the filter with the fewest matches, which it cannot tell for itself."""
        matching, everyone = super().filter_queryset(visible), Request.objects.all()
        candidates = [self.filters[name].filter(everyone, self.given[name]) for name in INDEXED if name in self.given]
        candidates += [visible] if visible.query.has_filters() else []
        if len(candidates) < 2 or database.is_postgresql():
            return matching
        for name in self.given.keys() & StrictFilters.base_filters.keys():  # Every index also covers the dates.
            candidates = [self.filters[name].filter(rows, self.given[name]) for rows in candidates]
        return matching.starting_from(min(candidates, key=lambda rows: rows.values("pk")[:MOST_COUNTED].count()))


class ExportFilters(RequestFilters):
    texts = filters.ChoiceFilter(choices=[("true", "true"), ("false", "false")], method=lambda rows, *given: rows)
    excel = filters.ChoiceFilter(choices=[("true", "true"), ("false", "false")], method=lambda rows, *given: rows)


class UsageFilters(GroupFilters):
    """This class only validates the filters. `usage.report` applies them."""

    day = filters.DateFilter(input_formats=["%Y-%m-%d"], help_text="As 2030-01-31.", validators=[_validate_year])
    month = filters.DateFilter(input_formats=["%Y-%m"], help_text="As 2030-01.", validators=[_validate_year])
    group_by = filters.CharFilter(validators=[_validate_groups], help_text=f"Any of {','.join(GROUPS)}.")

    @property
    def groups(self) -> list[str]:
        return self.given["group_by"].split(",") if "group_by" in self.given else []


class KeyFilters(StrictFilters):
    team = NameFilter(Team, "name")
    user = NameFilter(User, "username")


class AuditFilters(StrictFilters):
    action = filters.ChoiceFilter(choices=AuditEntry.Action.choices)
    actor = filters.CharFilter(strip=False)
    via = filters.ChoiceFilter(choices=Request.Via.choices)
