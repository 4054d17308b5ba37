"""One page for all the requests of an agent's session, or of a conversation."""

from typing import Any

from django.db.models import BigIntegerField, Count, F, Q, Sum
from django.http import HttpRequest, HttpResponse

from requests_app.admin import filter_bar, record_page
from requests_app.admin.formats import counted, format_cost, format_interval, format_second
from requests_app.admin.listing import Listing
from requests_app.admin.pages import caller_of, render, url
from requests_app.admin.turns import Turn
from requests_app.api.control import pages
from requests_app.auth.callers import Caller
from requests_app.core import database, money
from requests_app.core.errors import ApiError
from requests_app.models import Request
from requests_app.models.fields import printable

KINDS = ("session", "conversation")
PAGE_SIZE = 20
SHOWN_BYTES = 2**19  # of each request's input, and again of its output


def page(http: HttpRequest) -> HttpResponse:
    if redirection := filter_bar.tidied(http):
        return redirection
    caller = caller_of(http)
    listing = Listing(http.GET, caller)
    given = listing.chosen.given
    if given.keys() - {"user"} not in [{kind} for kind in KINDS]:
        raise ApiError("invalid_value", "Name one session or one conversation, and its user if you like.")
    kind, asked = next(each for each in KINDS if each in given), http.GET.get("p", "")
    with database.read_snapshot():
        parts = listing.chosen.parts(caller.reach("view_request"))
        totals = _totals(parts)
        if not (count := totals["requests"]):
            raise ApiError("not_found", f"There is no request of that {kind}.")
        # The first page has the newest requests, since those are the ones that someone may want to stop.
        last = -(-count // PAGE_SIZE)
        number = min(last, max(1, int(asked))) if asked.isdecimal() and len(asked) < 19 else 1
        pks = [pk for _, pk in pages.first(parts, number * PAGE_SIZE)[(number - 1) * PAGE_SIZE :]]
        records = list(
            Request.objects.filter(pk__in=pks).select_related("user", "aborter").order_by("created_at", "pk")
        )
        exchanges = [_exchange(each, caller, number == last and each is records[0]) for each in records]
    return render(
        http,
        "thread",
        title=printable(f"{kind.capitalize()} {given[kind]}"),
        kind=kind,
        figures={
            "Requests": f"{count:,}",
            "Live": f"{totals['live']:,}",
            "Tokens in": f"{totals['tokens_in']:,}",
            "Tokens out": f"{totals['tokens_out']:,}",
            "Total cost": money.as_text(totals["cost"]) if totals["priced"] else "no price",
        },
        exchanges=exchanges,
        earlier=number < last and listing.link(p=number + 1),
        later=number > 1 and listing.link(p=number - 1),
        stop=caller.can_somewhere("abort_request") and url("request_abort_some", **given),
        as_list=url("request_changelist", **given),
    )


def _totals(parts: pages.Parts) -> dict[str, int]:
    sums = {
        "requests": Count("pk"),
        "live": Count("pk", filter=Q(finished_at=None)),
        "priced": Count("cost"),
        "tokens_in": Sum("prompt_tokens", filter=Q(started_at__isnull=False), default=0),
        "tokens_out": Sum("completion_tokens", default=0),
        "micros": Sum(F("cost") / money.MILLION, default=0, output_field=BigIntegerField()),
        "picos": Sum(F("cost") % money.MILLION, default=0, output_field=BigIntegerField()),
    }
    found = [part.aggregate(**sums) for part in parts]
    totals = {name: sum(int(each[name]) for each in found) for name in sums}
    return totals | {"cost": totals["micros"] * money.MILLION + totals["picos"]}


def _exchange(record: Request, caller: Caller, is_first: bool) -> dict[str, Any]:
    texts = record_page.read_texts(record, caller, SHOWN_BYTES)
    turns = texts.turns if is_first else _new_turns(texts.turns)
    left_out = len(texts.turns) - len(turns)
    return {
        "record": record,
        "texts": texts,
        "turns": turns,
        "left_out": left_out and counted(left_out, "earlier turn"),
        "abort": record.abort_reason and _abort(record),
        "error": record_page.error_of(record, texts),
        "at": format_second(record.created_at),
        "took": format_interval(record.created_at, record.finished_at),
        "cost": format_cost(record.cost),
    }


def _abort(record: Request) -> str | None:
    cause = f"by {record.aborter_name}" if record.aborter_name else f"({record.abort_reason})"
    return printable(f"Aborted {cause}{': ' if record.abort_note else '.'}{record.abort_note}")


def _new_turns(turns: list[Turn]) -> list[Turn]:
    """A client sends the whole conversation each time. What follows the last answer in it is new.

    An assistant's turn at the very end is no answer. It is the start of one, which the model is to go on with.
    """
    asked = max((place for place, turn in enumerate(turns) if turn.role != "assistant"), default=0)
    answered = max((place for place, turn in enumerate(turns[:asked]) if turn.role == "assistant"), default=-1)
    return turns[answered + 1 :]
