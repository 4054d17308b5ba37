"""Query parameters. One that is unknown, repeated or empty is refused, as ignoring it would match too much."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from functools import cache, cached_property
from itertools import product
from typing import Any, Self

import django_filters as filters
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet
from django.forms import Form, SelectMultiple
from django.http import QueryDict

from requests_app.core import database
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.lifecycle import versions
from requests_app.models import ApiKey, AuditEntry, Batch, Request, Team
from requests_app.models.requests import LIVE, RequestQuerySet
from requests_app.reporting.models import ModelNames, known_names
from requests_app.reporting.usage import GROUPS, midnight

# The filters that have an index each. Usually the most selective is first.
INDEXED = ("label", "session", "conversation", "end_user", "batch", "abort_reason", "key", "user", "team", "model")
SEARCHED = tuple(name for name in INDEXED if name != "abort_reason")
COUNTED = (1000, 10_000, 50_000)  # To compare filters, their matches are counted up to each of these in turn.
SHORTEST_ID_START = 4  # To search by the start of an id, give this many characters after a prefix such as `cmpl-`.
PERIODS = {"15m": 15, "1h": 60, "24h": 24 * 60, "7d": 7 * 24 * 60, "30d": 30 * 24 * 60}  # in minutes


def validate_query(query: QueryDict, form: Form, others: Collection[str] = ()) -> None:
    """Checks a query with the form that is bound to it. `others` are parameters that the route reads by itself."""
    for name, values in query.lists():
        if name not in form.fields and name not in others:
            message = f"There is no parameter {quoted(name)}. They are: {', '.join([*form.fields, *others])}."
            raise ApiError("unknown_field", message, name[:120])
        if len(values) > 1 and not (name in form.fields and isinstance(form.fields[name].widget, CommaSeparated)):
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


def _choice(*values: str, help_text: str = "") -> Any:
    return filters.ChoiceFilter(choices=[(value, value) for value in values], help_text=help_text)


def _any_of(conditions: Iterable[Q]) -> Q:
    """Unlike an empty Q, it matches nothing when there are no conditions."""
    return Q(Q(pk__in=[]), *conditions, _connector=Q.OR)


def _without_exclusions(condition: Q) -> Q:
    """The part of a condition that an index can look up."""
    return Q(*(child for child in condition.children if isinstance(child, tuple)))


class CommaSeparated(SelectMultiple):
    """Reads a parameter that may be repeated, and may hold several values with commas between them."""

    def value_from_datadict(self, data: Any, files: Any, name: str) -> list[str]:
        return list(dict.fromkeys(value for values in data.getlist(name) for value in values.split(",")))


class NameFilter(filters.CharFilter):
    """Filters by a related row's name. It finds the primary key first, as a join could not use the list's index."""

    def __init__(self, model: Any, column: str) -> None:
        super().__init__(strip=False)
        self._named, self._column = model, column

    def find(self, name: str) -> int | None:
        if not name.isprintable():  # No such name is stored, and a database may refuse to look for it.
            return None
        return self._named.objects.filter(**{self._column: name}).values_list("pk", flat=True).first()

    def filter(self, rows: QuerySet[Any], name: str) -> QuerySet[Any]:
        if not name:
            return rows
        return rows.filter(**{self.field_name: found}) if (found := self.find(name)) else rows.none()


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

    @cached_property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self.form.cleaned_data.items() if name in self.data}


class GroupFilters(StrictFilters):
    status = filters.MultipleChoiceFilter(
        choices=Request.Status.choices, widget=CommaSeparated, help_text="Repeat it, or use commas, for several."
    )
    user = NameFilter(User, "username")
    key = NameFilter(ApiKey, "public_id")
    team = NameFilter(Team, "name")
    end_user = filters.CharFilter(strip=False)
    model = filters.CharFilter(strip=False, help_text="Its name, its short name or an alias.")

    @cached_property
    def given(self) -> dict[str, Any]:
        given = super().given
        return given | {"model": ModelNames().full(given["model"])} if given.get("model") else given


class RequestFilters(GroupFilters):
    abort_reason = filters.ChoiceFilter(choices=Request.Reason.choices)
    label = filters.CharFilter(strip=False)
    session = filters.CharFilter(strip=False)
    conversation = filters.CharFilter(strip=False)
    batch = NameFilter(Batch, "public_id")
    weight_version = filters.CharFilter(strip=False, help_text="It has a token from this version of the weights.")
    stage = _choice("live", "ended", help_text="Live is queued or running.")
    last = _choice(*PERIODS, "today", help_text="Created at most this long ago, or since midnight in UTC.")
    ended_after = filters.IsoDateTimeFilter(validators=[_validate_year], help_text="Ended then or later, or is live.")
    q = filters.CharFilter(strip=False, help_text="An id or its start, a choice's id, or a whole name of any kind.")

    def filter_queryset(self, visible: RequestQuerySet) -> RequestQuerySet:
        """All matches as one query. It suits a few rows, such as the live ones. To sort or count, use `parts`."""
        return visible.filter(self._period, self._ended, *map(_any_of, self._alternatives))

    def parts(self, reach: Sequence[Q]) -> list[RequestQuerySet]:
        """The matches within `Caller.reach`, as queries that do not overlap, and that each follow one index.

        A part that excludes another's rows comes after it, which `pages.first` relies on to stay quick.
        """

        @cache
        def count(indexed: Q, most: int) -> int:
            return Request.objects.filter(indexed, self._period).values("pk")[:most].count()

        def rarest(indexed: list[Q]) -> Q:
            for most in COUNTED:
                for each in indexed:
                    if count(each, most) < most:
                        return each
            return indexed[0]

        parts = []
        for conditions in product(*self._alternatives, reversed(reach)):
            part = Request.objects.filter(self._period, self._ended, *conditions)
            indexed = [_without_exclusions(each) for each in conditions if each]
            # SQLite cannot tell for itself which of the indexes has the fewest matches.
            if len(indexed) > 1 and not database.is_postgresql():
                part = part.starting_from(Request.objects.filter(rarest(indexed), self._period))
            parts.append(part)
        return parts

    @cached_property
    def _period(self) -> Q:
        """The condition on `created_at`, which every index of the list covers."""
        starts = [self.given["created_after"]] if "created_after" in self.given else []
        if self.given.get("last") == "today":
            starts.append(midnight(database.now().date()))
        elif "last" in self.given:
            starts.append(database.now() - timedelta(minutes=PERIODS[self.given["last"]]))
        bounds = {"created_at__gte": max(starts, default=None), "created_at__lt": self.given.get("created_before")}
        return Q(**{lookup: at.astimezone(UTC) for lookup, at in bounds.items() if at})

    @property
    def _ended(self) -> Q:
        ended = ~Q(finished_at=None) if self.given.get("stage") == "ended" else Q()
        if at := self.given.get("ended_after"):
            ended &= ~Q(finished_at__lt=at.astimezone(UTC))
        return ended

    @cached_property
    def _alternatives(self) -> list[list[Q]]:
        """For each filter, the ways to match it. They do not overlap, and each has an index."""
        found = [list(self._search(self.given["q"]))] if "q" in self.given else []
        found += [self._named(name, self.given[name]) for name in INDEXED if name in self.given]
        if "weight_version" in self.given:
            found.append([versions.has_token_from(self.given["weight_version"])])
        statuses = self.given.get("status")
        if self.given.get("stage") == "live":
            statuses = [status for status in LIVE if statuses is None or status in statuses]
        return found if statuses is None else [*found, [Q(status=status) for status in statuses]]

    def _named(self, kind: str, name: str) -> list[Q]:
        value = self.filters[kind].find(name) if isinstance(self.filters[kind], NameFilter) else name
        return [Q(**{kind: value})] if value else []

    def _search(self, text: str) -> Iterator[Q]:
        """Looks in every kind of name. A request that has the name twice is found under the first kind only."""
        term, kinds = text.strip() or text, []
        if len(term.replace("_", "-").partition("-")[2]) >= SHORTEST_ID_START:
            # LIKE would not use the index.
            kinds.append(Q(pk__in=Request.objects.filter(public_id__gte=term, public_id__lt=f"{term}z").values("pk")))
        stem, _, index = term.rpartition("_")  # An abort names each choice as ID_0, ID_1 and so on.
        if stem and index.isdecimal() and len(index) < 10:
            kinds.append(Q(pk__in=Request.objects.filter(public_id=stem, choice_count__gt=int(index)).values("pk")))
        kinds += [each for name in {text, term} for kind in SEARCHED for each in self._named(kind, name)]
        if keys := list(ApiKey.objects.filter(name=term).values_list("pk", flat=True) if term.isprintable() else []):
            kinds.append(Q(key__in=keys))
        models = known_names()
        kinds += [Q(model=name) for name in sorted(models) if name.endswith(f"/{term}")]
        earlier = Q()
        for kind in kinds:
            if Request.objects.filter(kind).exists():
                yield kind & earlier
                earlier &= ~kind


class ExportFilters(RequestFilters):
    texts = _choice("true", "false")
    excel = _choice("true", "false")
    columns = _choice("all", help_text="Adds the record's other fields to a CSV, such as `team` and `cost`.")


class UsageFilters(GroupFilters):
    """This class only validates the filters. `usage.report` applies them."""

    day = filters.DateFilter(input_formats=["%Y-%m-%d"], help_text="As 2030-01-31.", validators=[_validate_year])
    month = filters.DateFilter(input_formats=["%Y-%m"], help_text="As 2030-01.", validators=[_validate_year])
    group_by = filters.CharFilter(validators=[_validate_groups], help_text=f"Any of {','.join(GROUPS)}.")

    @property
    def groups(self) -> list[str]:
        return self.given["group_by"].split(",") if "group_by" in self.given else []


class UsageExportFilters(UsageFilters):
    excel = _choice("true", "false")


class KeyFilters(StrictFilters):
    team = NameFilter(Team, "name")
    user = NameFilter(User, "username")


class AuditFilters(StrictFilters):
    action = filters.ChoiceFilter(choices=AuditEntry.Action.choices)
    actor = filters.CharFilter(strip=False)
    via = filters.ChoiceFilter(choices=Request.Via.choices)
