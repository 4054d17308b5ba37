"""The console's home page. A team's admin gets the figures of their teams, and nothing about engines."""

from typing import Any

from django.http import HttpRequest, HttpResponse, QueryDict
from django.template.loader import render_to_string

from requests_app.admin import listing, notices
from requests_app.admin.formats import format_seconds, format_share
from requests_app.admin.pages import caller_of, render, url
from requests_app.api.control import pages
from requests_app.auth.callers import Caller
from requests_app.core import database
from requests_app.models import Process, Request
from requests_app.models.fields import printable
from requests_app.models.requests import LIVE
from requests_app.reporting import overview
from requests_app.reporting.models import short_model

LISTED_REQUESTS = 20
NO_VALUE = "\N{EN DASH}"


def page(http: HttpRequest) -> HttpResponse:
    caller = caller_of(http)
    if not caller.can_somewhere("view_request"):
        return render(http, "dashboard", title="Dashboard")
    with database.read_snapshot():
        shown = {name.replace("-", "_"): html for name, html in parts(caller, notices.State.read(caller)).items()}
        rows = listing.first_rows(live(caller), caller)
    return render(http, "dashboard", title="Dashboard", parts=shown, rows=rows, span=span_of(http.GET))


def span_of(query: QueryDict) -> str:
    """The charts' range. It is in the page's address, so that Back and a reload keep it."""
    return "day" if query.get("span") == "day" else "hour"


def live(caller: Caller) -> list[int]:
    """The newest running requests, and after them the newest queued ones."""
    found: list[int] = []
    for status in reversed(LIVE):
        if room := LISTED_REQUESTS - len(found):
            few = Request.objects.filter(status=status)
            found += [pk for _, pk in pages.first([caller.visible().starting_from(few)], room)]
    return found


def parts(caller: Caller, state: notices.State) -> dict[str, str]:
    """The HTML of all that changes, but for the list and the charts, by each element's id."""
    now = overview.present(caller.reach("view_request"))
    used, total = (sum(getattr(engine, f"kv_tokens_{name}") for engine in state.engines) for name in ("used", "total"))
    paused = {(pause.scope, pause.name) for pause in state.pauses}
    may_pause = caller.can("pause")

    def pause_link(scope: str, name: str) -> str | None:
        return url("pause_add", scope=scope, name=name) if may_pause and (scope, name) not in paused else None

    users = [
        {name: f"{user[name]:,}" for name in (*LIVE, "tokens")}
        | {
            "name": user["name"],
            "list": url("request_changelist", user=user["name"]),
            "pause": pause_link("user", user["name"]),
            "abort": caller.can_somewhere("abort_request") and url("request_abort_some", user=user["name"]),
        }
        for user in now["users"]
    ]
    shown = {
        "figure-requests": f"{now['requests_per_minute']:,.{1 if now['requests_per_minute'] < 100 else 0}f}",
        "figure-errors": format_share(now["error_share"]) or NO_VALUE,
        "figure-first-token": format_seconds(now["first_token_seconds"]) or NO_VALUE,
        "count": f"{now['running']:,} running, {now['queued']:,} queued",
        "users": render_to_string("reins/parts/users.html", {"users": users}),
    }
    if not caller.can("view_request"):
        return shown | {"figure-output": f"{now['tokens']:,}"}
    engines = [_engine(each, each.shown_state) | {"pause": pause_link("engine", str(each))} for each in state.engines]
    engines += [_engine(loss.engine, "lost") | {"error": loss.cause} for loss in state.losses if not loss.is_replaced]
    return shown | {
        "figure-tokens": f"{sum(engine.tokens_per_second for engine in state.engines):,.0f}",
        "figure-queued": f"{now['queued']:,}",
        "figure-kv": format_share(used / total if total else None) or NO_VALUE,
        "engines": render_to_string("reins/parts/engines.html", {"engines": engines}),
    }


def _engine(engine: Process, state: str) -> dict[str, Any]:
    used, total = engine.kv_tokens_used, engine.kv_tokens_total
    return {
        "id": engine.public_id,
        "model": printable(short_model(engine.model)),
        "aliases": ", ".join(engine.aliases or ()),
        "where": " · ".join(filter(None, [engine.public_id, engine.device, engine.host])),
        "state": state,
        "error": printable(engine.error),
        "sequences": str(engine.sequences),
        "kv": f"{used:,} of {total:,}" if total else "",
        "share": f"{100 * used / (total or 1):.1f}",
    }
