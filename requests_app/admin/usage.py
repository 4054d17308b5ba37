"""The usage page: charts by day, and a table of totals."""

from datetime import date, timedelta
from decimal import Decimal
from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.utils import timezone

from requests_app.admin import filter_bar
from requests_app.admin.formats import format_amount
from requests_app.admin.forms import add_error
from requests_app.admin.pages import ReadOnlyAdmin, granted_in_teams, render, require_somewhere, url
from requests_app.api.control.filters import UsageFilters
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError
from requests_app.models import ApiKey, Request, Tally
from requests_app.models.fields import printable
from requests_app.reporting import usage

LISTED_GROUPS = 200
CHARTED_GROUPS = 6  # The others are drawn as one.
CHARTED_DAYS = 366
SPLITS = ("team", "user", "key", "model", "status")  # what a chart can be split by
FILTERS = ("created_after", "created_before", "model", "team", "user", "key", "end_user")


@admin.register(Tally)
class UsageAdmin(ReadOnlyAdmin):
    has_view_permission = granted_in_teams("view_request")

    def get_urls(self) -> list[URLPattern]:
        return [path("", self.admin_site.admin_view(self.changelist_view), name="requests_app_tally_changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        caller = require_somewhere(request, "view_request")
        if not request.META.get("QUERY_STRING"):
            return redirect(f"{request.path}?group_by=user&created_after={timezone.now():%Y-%m}-01")
        # A query of empty fields asks for all time. It is left in the address, because no query means this month.
        is_blank = not any(value.strip() for _, values in request.GET.lists() for value in values)
        if not is_blank and (redirection := filter_bar.tidied(request)):
            return redirection
        query = QueryDict(mutable=True) if is_blank else request.GET.copy()
        if "group_by" in query:
            query["group_by"] = ",".join(query.getlist("group_by"))  # The form has a checkbox for each group.
        form, results = UsageFilters(query, Request.objects.none()).form, {}
        if form.is_valid():
            filter_bar.check_model(form, caller)
        if form.is_valid():
            asked = UsageFilters.read(query, Request.objects.none())
            try:
                results = _table(asked, query, caller) | {
                    "charts": _charts(asked, query, caller),
                    "split": _split(asked),
                }
            except ApiError as error:
                add_error(form, error)
        bar = filter_bar.fields(form, [*FILTERS, *(name for name in ("day", "month") if name in query)], caller)
        return render(
            request,
            "usage",
            400 if form.errors else 200,
            title="Usage",
            query=query.urlencode(),
            bar=bar,
            periods=_periods(query),
            groups=[
                (name, name.replace("_", " "), name in query.get("group_by", "").split(",")) for name in usage.GROUPS
            ],
            group_errors=form.errors.get("group_by"),
            statuses=[(status, status in form["status"].value()) for status in Request.Status.values],
            status_errors=form.errors.get("status"),
            **results,
        )


def _periods(query: QueryDict) -> list[tuple[str, str, bool]]:
    """Each preset's name and link, and whether it is the chosen one. They are whole days, whose totals are stored."""
    today = timezone.now().date()
    month = today.replace(day=1)
    presets: dict[str, tuple[date | None, date | None]] = {
        "Today": (today, None),
        "7 days": (today - timedelta(days=6), None),
        "30 days": (today - timedelta(days=29), None),
        "This month": (month, None),
        "Last month": ((month - usage.DAY).replace(day=1), month),
        "All time": (None, None),
    }
    names, found = ("created_after", "created_before"), []
    chosen = [query.get(name, "").removesuffix("T00:00") for name in names]
    others = {name: values for name, values in query.lists() if name not in (*names, "day", "month")}
    for title, days in presets.items():
        bounds = {name: str(day) for name, day in zip(names, days, strict=True) if day}
        link = url("tally_changelist", **({"group_by": ""} if not (others or bounds) else others), **bounds)
        found.append((title, link, chosen == [str(day or "") for day in days]))
    return found


def _table(asked: UsageFilters, query: QueryDict, caller: Caller) -> dict[str, Any]:
    rows = list(usage.report(asked.groups, asked.given, caller))
    if not {"day", "month"} & set(asked.groups):
        rows.sort(key=_tokens, reverse=True)
    most, shown = max(map(_tokens, rows), default=0) or 1, rows[:LISTED_GROUPS] if asked.groups else []
    keys = _key_names({row["key"] for row in shown if row.get("key")})
    cost = sum((Decimal(row["cost"]) for row in rows), Decimal())
    return {
        "columns": [name.replace("_", " ") for name in asked.groups],
        "rows": [
            {
                "groups": [keys.get(row[name]) if name == "key" else printable(row[name]) for name in asked.groups],
                "sums": [f"{row[name]:,}" for name in usage.SUMS],
                "cost": format_amount(Decimal(row["cost"])),
                "exact_cost": row["cost"],
                "shares": [f"{100 * row[name] / most:.1f}" for name in usage.SUMS[1:]],
                "link": _requests_of({name: row[name] for name in asked.groups}, asked, query),
            }
            for row in shown
        ],
        "unlisted": len(rows) - len(shown) if asked.groups else 0,
        "totals": [*(f"{sum(row[name] for row in rows):,}" for name in usage.SUMS), format_amount(cost)],
    }


def _split(asked: UsageFilters) -> str | None:
    return next((name for name in asked.groups if name in SPLITS), None)


def _charts(asked: UsageFilters, query: QueryDict, caller: Caller) -> dict[str, Any] | None:
    """The tokens and the cost of each day, split by the first group that has few values."""
    split = _split(asked)
    if not (days := list(usage.report(["day"], asked.given, caller))):
        return None
    last = date.fromisoformat(days[-1]["day"])
    count = min(CHARTED_DAYS, max(7, (last - date.fromisoformat(days[0]["day"])).days + 1))
    first = last - (count - 1) * usage.DAY
    groups = [row[split] for row in sorted(usage.report([split], asked.given, caller), key=_tokens)] if split else []
    named = [name for name in reversed(groups) if name][:CHARTED_GROUPS]
    keys = _key_names(set(named)) if split == "key" else {}
    labels = [keys.get(name) or printable(name) for name in named]
    if rest := set(groups) - set(named):
        labels.append(f"no {split}" if rest == {None} else "others")
    labels = labels or ["total"]
    # The last series starts as each day's total, and what the named ones have is taken from it.
    series: list[Any] = [[{"tokens": 0, "cost": Decimal()} for _ in range(count)] for _ in range(len(named) + 1)]
    for row in [
        *days,
        *(usage.report(["day", split], asked.given | {split: named}, caller) if split and named else ()),
    ]:
        if (at := (date.fromisoformat(row["day"]) - first).days) >= 0:
            for name, amount in ("tokens", _tokens(row)), ("cost", Decimal(row["cost"])):
                series[-1][at][name] += -amount if split in row else amount
                if split and split in row:
                    series[named.index(row[split])][at][name] = amount
    points = {
        name: [[max(0, float(day[name])) for day in each] for each in series[: len(labels)]]
        for name in ("tokens", "cost")
    }
    return points | {
        "labels": labels,
        "start": usage.midnight(first).timestamp(),
        "step": usage.DAY.total_seconds(),
        "link": _requests_of({}, asked, query),
    }


def _requests_of(group: dict[str, Any], asked: UsageFilters, query: QueryDict) -> str | None:
    """The list of the requests that a row adds up. No filter finds those that lack a value."""
    if None in group.values():
        return None
    filters = {name: ",".join(values) for name, values in query.lists() if name != "group_by"} | group
    starts, ends = ([asked.given[name]] if name in asked.given else [] for name in FILTERS[:2])
    for name, suffix, longest in ("day", "", 1), ("month", "-01", 31):
        if filters.pop(name, None):
            start = date.fromisoformat(group[name] + suffix) if name in group else asked.given[name]
            end = start + longest * usage.DAY
            starts.append(usage.midnight(start))
            ends.append(usage.midnight(end if name == "day" else end.replace(day=1)))
    bounds = {"created_after": max(starts, default=None), "created_before": min(ends, default=None)}
    filters |= {name: at.isoformat() for name, at in bounds.items() if at}
    return url("request_changelist", **{name: printable(value) for name, value in filters.items()})


def _key_names(ids: set[str]) -> dict[str, str]:
    return {key.public_id: str(key) for key in ApiKey.objects.filter(public_id__in=ids).only("name", "public_id")}


def _tokens(row: dict[str, Any]) -> int:
    return row["prompt_tokens"] + row["completion_tokens"]
