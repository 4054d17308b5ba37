"""Usage reports. Each adds the daily tallies of settled requests to the few requests that are not settled yet."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from django.db import connection
from django.db.models import BigIntegerField, CharField, Count, F, Q, QuerySet, Sum
from django.db.models.functions import Cast, Coalesce, Left

from requests_app.auth.callers import Caller
from requests_app.core import database, money
from requests_app.core.errors import invalid
from requests_app.core.reply_memory import Meter
from requests_app.models import ApiKey, PrunedDay, Request, Tally
from requests_app.models.fields import AnyTextField

GROUPS = ("day", "month", "team", "user", "key", "end_user", "model", "status")
FILTERS = (*GROUPS, "created_after", "created_before")
SUMS = ("requests", "prompt_tokens", "completion_tokens")
_STORED_SUMS = (*SUMS, "cost_micros", "cost_picos")
DAY = timedelta(days=1)
ROW_BYTES = 250  # what a group's sums take in memory, besides its names
EARLIEST, LATEST = datetime(1, 1, 2, tzinfo=UTC), datetime(9999, 12, 1, tzinfo=UTC)  # for a period with an open end

TALLY_KEYS = ("by_end_user", "end_user", "day", "key", "user_id", "model", "status", "team")
Share = tuple[tuple[Any, ...], list[int]]  # the values of TALLY_KEYS, and what to add to that row
_TALLY_COLUMNS = {name: name for name in ("team", "key", "end_user", "model", "status")} | {"user": "user__username"}
_RECORD_COLUMNS = _TALLY_COLUMNS | {"key": "key__public_id", "team": "team__name"}
_COUNTED_AT = Coalesce("carried_at", "created_at")
_RECORD_SUMS = [
    Count("pk"),
    Sum("prompt_tokens", filter=Q(started_at__isnull=False), default=0),
    Sum("completion_tokens", default=0),
    Sum(F("cost") / money.MILLION, default=0, output_field=BigIntegerField()),
    Sum(F("cost") % money.MILLION, default=0, output_field=BigIntegerField()),
]
_SPENT = f"""
    SELECT sum(prompt_tokens + completion_tokens), sum(cost_micros), sum(cost_picos) FROM {Tally._meta.db_table}
    WHERE "{{kind}}" = %s AND by_end_user = FALSE AND day >= %s AND day < %s
    UNION ALL
    SELECT sum(prompt_tokens + completion_tokens), sum(cost / {money.MILLION}), sum(cost %% {money.MILLION})
    FROM {Request._meta.db_table} {{index}}
    WHERE {{kind}}_id IS NOT NULL AND NOT settled AND started_at IS NOT NULL
    AND {{kind}}_id = %s AND coalesce(carried_at, created_at) >= %s AND coalesce(carried_at, created_at) < %s
"""


def add(requests: Iterable[Request]) -> None:
    """Adds ended requests to the tallies. The caller must mark them settled in the same transaction."""
    by_end_user = _totals(_share(request) for request in requests).items()
    _add([*by_end_user, *(((False, "", *key[2:]), sums) for key, sums in by_end_user)])


def remove_end_users(settled: Sequence[Request]) -> None:
    """Counts these requests as if they had no end user. The caller must clear theirs in the same transaction."""
    _move_to_nobody(_totals(map(_share, settled)))


def remove_deleted_end_users(tallies: QuerySet[Tally]) -> None:
    """Does the same for all that these tallies hold beyond their records, which is what a prune has deleted.

    The share of a request that has come meanwhile stays, since its own erasure will look for it here.
    """

    def read() -> dict[tuple[Any, ...], tuple[int, ...]]:
        rows = tallies.values_list(*TALLY_KEYS, *_STORED_SUMS)
        return {row[: len(TALLY_KEYS)]: row[len(TALLY_KEYS) :] for row in rows}

    stored, before = read(), None
    while stored != before:  # If a request was settled between the two reads, they do not describe one moment.
        names, users = ({key[TALLY_KEYS.index(column)] for key in stored} for column in ("end_user", "user_id"))
        named = Request.objects.alias(sender=database.unindexed("user")).filter(end_user__in=names, sender__in=users)
        recorded = _totals(_share(each) for each in named.select_related("key", "team") if each.settled)
        stored, before = read(), stored
    beyond = {key: [whole - part for whole, part in zip(stored[key], recorded[key], strict=True)] for key in stored}
    _move_to_nobody({key: sums for key, sums in beyond.items() if any(sums)})


def _move_to_nobody(shares: Mapping[tuple[Any, ...], list[int]]) -> None:
    """Takes these amounts from the tallies of end users. Only one transaction at a time may do so."""
    names, days = ({key[TALLY_KEYS.index(column)] for key in shares} for column in ("end_user", "day"))
    near = Tally.objects.filter(by_end_user__in=[True], end_user__in=names, day__in=days)
    found = {row[1:]: row[0] for row in near.values_list("pk", *TALLY_KEYS) if row[1:] in shares}
    # Rows are locked in the order in which `add` locks them, so those with no end user come first.
    _add(((True, "", *key[2:]), shares[key]) for key in found)
    _add((key, [0] * len(_STORED_SUMS)) for key in found)  # ORDER BY could sort otherwise, by the database's collation.
    named, left = Tally.objects.filter(pk__in=found.values()), []
    for tally in named:
        key = tuple(getattr(tally, name) for name in TALLY_KEYS)
        left.append((key, [getattr(tally, name) - part for name, part in zip(_STORED_SUMS, shares[key], strict=True)]))
    named.delete()
    _add((key, sums) for key, sums in left if any(sums))


def _share(r: Request) -> Share:
    """What the request adds to the tally of its end user."""
    key = True, r.end_user or "", r.counted_on, r.key_name, r.user_id, r.model or "", r.status, r.team_name
    return key, [1, r.prompt_tokens if r.started_at else 0, r.completion_tokens, *divmod(r.cost or 0, money.MILLION)]


def _totals(shares: Iterable[Share]) -> dict[tuple[Any, ...], list[int]]:
    by_key = defaultdict(list)
    for key, amounts in shares:
        by_key[key].append(amounts)
    totals = {key: list(map(sum, zip(*rows, strict=True))) for key, rows in by_key.items()}
    return defaultdict(lambda: [0] * len(_STORED_SUMS), totals)


def _add(shares: Iterable[Share]) -> None:
    database.add_to_rows(Tally, TALLY_KEYS, _STORED_SUMS, _totals(shares))


def spent(kind: str, pk: int, name: str, start: date, end: date) -> tuple[int, int]:
    """The tokens and the picos of a "key" or a "team" in a period.

    It is one statement, so that a request that is being settled counts exactly once. It is plain SQL because an engine
    runs it in each commit.
    """
    times = (connection.ops.adapt_datetimefield_value(midnight(day)) for day in (start, end))
    index = database.indexed_by(f"request_{kind}_spending")
    with connection.cursor() as cursor:
        rows = cursor.execute(_SPENT.format(kind=kind, index=index), [name, start, end, pk, *times]).fetchall()
    tokens, micros, picos = (sum(int(value or 0) for value in column) for column in zip(*rows, strict=True))
    return tokens, micros * money.MILLION + picos


def cost_this_month(kind: str, pk: int, name: str) -> str:
    return money.as_text(spent(kind, pk, name, *month_of(database.now().date()))[1])


def month_of(day: date) -> tuple[date, date]:
    """The first day of this day's month, and of the next month."""
    return day.replace(day=1), (day.replace(day=1) + 31 * DAY).replace(day=1)


def tokens_of(key: ApiKey, day: date) -> int:
    return spent("key", key.pk, key.public_id, day, day + DAY)[0]


def report(
    groups: Sequence[str], filters: Mapping[str, Any], caller: Caller | None, meter: Meter | None = None
) -> Iterator[dict[str, Any]]:
    """Returns a row for each group. It covers what the caller may see, or everything if there is none."""
    meter = meter or Meter()
    start, end = _period(filters)
    given = {name: filters[name] for name in _TALLY_COLUMNS if name in filters}
    matching = {name: value if isinstance(value, list) else [value] for name, value in given.items()}
    by_end_user = "end_user" in {*groups, *filters} or bool(caller and caller.token)
    tallies = Tally.objects.filter(_visible_tallies(caller), by_end_user__in=[by_end_user])
    tallies = tallies.filter(**{f"{_TALLY_COLUMNS[name]}__in": values for name, values in matching.items()})
    records: Any = (caller.visible() if caller else Request.objects.all()).alias(counted_at=_COUNTED_AT)
    records = records.filter(**{f"{_RECORD_COLUMNS[name]}__in": values for name, values in matching.items()})

    first_day, end_day = (start - timedelta.resolution).date() + DAY, end.date()  # the period's whole days
    tallies = tallies.filter(day__gte=first_day, day__lt=end_day)
    # The cast keeps SQLite from reading every request through the grouped column's index, to save itself a sort.
    record_columns = {name: Cast(column, AnyTextField()) for name, column in _RECORD_COLUMNS.items()}

    with database.read_snapshot():
        remaining = [records.filter(counted_at__gte=start, counted_at__lt=end).unsettled()]
        for since, until in _partial_days(start, midnight(first_day), midnight(end_day), end):
            settled, carried = records.filter(settled=True), Q(carried_at__gte=since, carried_at__lt=until)
            remaining.append(settled.filter(carried_at=None, created_at__gte=since, created_at__lt=until))
            remaining.append(settled.starting_from(Request.objects.filter(carried)))
        totals = _sum(tallies, groups, _TALLY_COLUMNS, "day", [Sum(name, default=0) for name in _STORED_SUMS], meter)
        for some in remaining:
            for group, amounts in _sum(some, groups, record_columns, _COUNTED_AT, _RECORD_SUMS, meter).items():
                totals[group] = tuple(map(sum, zip(totals.get(group, [0] * len(amounts)), amounts, strict=True)))
    rows = ([value or None for value in group] + _with_cost(*totals[group]) for group in sorted(totals))
    return (dict(zip((*groups, *SUMS, "cost"), row, strict=True)) for row in rows)


def _with_cost(*sums: int) -> list[Any]:
    *counts, micros, picos = sums
    return [*counts, money.as_text(int(micros) * money.MILLION + int(picos))]


def _visible_tallies(caller: Caller | None) -> Q:
    if caller is None or caller.can("view_request"):
        return Q()
    own = Q(key=caller.key.public_id) if caller.key else Q()
    if not caller.sees_only_its_key:
        own = own | Q(user=caller.user, team=str(caller.team)) if caller.team_id else Q(user=caller.user)
    if caller.token:
        own &= Q(end_user=caller.token.end_user)
    return own | Q(team__in=caller.teams.values())


def midnight(day: date) -> datetime:
    return datetime.combine(day, time(), UTC)


def _period(filters: Mapping[str, Any]) -> tuple[datetime, datetime]:
    starts, ends = [filters.get("created_after", EARLIEST)], [filters.get("created_before", LATEST)]
    if day := filters.get("day"):
        starts, ends = [*starts, midnight(day)], [*ends, midnight(day + DAY)]
    if month := filters.get("month"):
        starts, ends = [*starts, midnight(month)], [*ends, midnight(month_of(month)[1])]
    return max(starts).astimezone(UTC), min(ends).astimezone(UTC)


def _partial_days(start: datetime, first: datetime, last: datetime, end: datetime) -> Iterator[tuple[datetime, ...]]:
    """The parts of a period before its first midnight and after its last. A tally covers a whole day, so not these."""
    parts = [("created_after", start, min(first, end)), ("created_before", max(first, last), end)]
    for param, since, until in parts:
        if since < until:
            if PrunedDay.objects.filter(day=since.date()).exists():
                rule = f"falls inside {since.date()}, whose records were deleted. Only that whole day's total is kept"
                raise invalid(param, rule)
            yield since, until


def _sum(
    rows: QuerySet[Any], groups: Sequence[str], columns: Mapping[str, Any], when: Any, sums: Sequence[Any], meter: Meter
) -> dict[tuple[str, ...], tuple[int, ...]]:
    """Returns the sums for each combination of the groups' values. A missing value is given as ""."""
    named = {f"sum_{index}": each for index, each in enumerate(sums)}
    if not groups:
        return {(): tuple(rows.aggregate(**named).values())}
    # Both databases write a date as ISO text, in UTC. Django's own truncation calls Python for each row on SQLite.
    periods = {name: Left(Cast(when, CharField()), length) for name, length in (("day", 10), ("month", 7))}
    found = rows.values_list(*(periods.get(name) or columns[name] for name in groups)).annotate(**named)
    if meter.room < math.inf:  # One row more than fits is enough for the meter to refuse.
        found = found[: int(meter.room) // ROW_BYTES + 1]
    totals = {tuple([value or "" for value in row[: -len(sums)]]): row[-len(sums) :] for row in found}
    meter.count(sum(ROW_BYTES + sum(map(len, group)) for group in totals))
    return totals
