"""The notices at the top of every page: the pauses in force, and engines that are lost, missing or at fault."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Exists, Q
from django.db.models.functions import Now
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.text import Truncator

from requests_app.admin.formats import counted, format_second
from requests_app.admin.pages import url
from requests_app.auth.callers import Caller
from requests_app.core import statements
from requests_app.models import Pause, Process
from requests_app.models.fields import printable
from requests_app.models.processes import LIVING
from requests_app.reporting import overview
from requests_app.reporting.models import short_model

SHOWN_PAUSES = SHOWN_FAULTS = 3
SHOWN_CHARACTERS = 160  # of a note or a cause. The pages of pauses and engines have all of it.
SHOWN_AFTER_RECOVERY = timedelta(hours=1)


@dataclass(frozen=True)
class State:
    pauses: list[Pause]
    engines: list[Process]
    losses: list[overview.Loss]

    @classmethod
    def read(cls, caller: Caller) -> "State":
        """Whoever may not see all pauses gets those of everyone, and of their teams' members and keys."""
        engines, losses = overview.engines() if sees_engines(caller) else ([], [])
        pauses = Pause.in_force()
        if not sees_pauses(caller):
            theirs = Q(user__in=User.objects.filter(memberships__team__in=caller.teams)) | Q(key__team__in=caller.teams)
            pauses = pauses.filter(Q(scope=Pause.Scope.ALL) | theirs)
        return cls(list(pauses), engines, losses)


def sees_pauses(caller: Caller) -> bool:
    return any(map(caller.can, ("view_request", "view_pause", "pause")))


def sees_engines(caller: Caller) -> bool:
    return caller.can("view_request") or caller.can("view_engine")


def html(caller: Caller, state: State | None = None) -> str:
    if state is None and statements.execute(*_all_is_well()):
        return ""
    state = state or State.read(caller)
    pauses = sorted(state.pauses, key=lambda pause: pause.scope != Pause.Scope.ALL)
    notices = [_pause(pause, caller) for pause in pauses[:SHOWN_PAUSES]]
    if more := len(pauses[SHOWN_PAUSES:]):
        link = caller.can("view_pause") and url("pause_changelist")
        notices.append({"id": "more", "kind": "warning", "title": f"And {counted(more, 'more pause')}.", "link": link})
    link = caller.can("view_engine") and url("engine_changelist")
    recently = timezone.now() - SHOWN_AFTER_RECOVERY
    notices += [_loss(loss) | {"link": link} for loss in state.losses if loss.at > recently or not loss.is_replaced]
    faulty = {each.model: each for each in state.engines if each.error and each.state == Process.State.READY}
    notices += [_fault(engine) | {"link": link} for engine in list(faulty.values())[:SHOWN_FAULTS]]
    if sees_engines(caller) and not state.engines and not state.losses:
        notices.append({"id": "none", "kind": "danger", "title": "No engine is running.", "link": link})
    return render_to_string("reins/parts/notices.html", {"notices": notices}) if notices else ""


@cache
def _all_is_well() -> tuple[Any, ...]:
    """SQL and its parameters, which find a row only if nobody would get a notice.

    Every page asks that, and building the queries of `State.read` would take a fifth of a list's time.
    """
    engines = Process.objects.engines()
    is_unwell = Q(loss__isnull=False) | (Q(stopped_at=None) & (~LIVING | Q(error__isnull=False)))
    unwell = engines.filter(is_unwell, beat_at__gt=Now() - overview.LOSSES_COUNTED)
    well = engines.living().filter(~Exists(unwell), ~Exists(Pause.objects.all()))
    sql, parameters = well.values("pk")[:1].query.sql_with_params()
    return sql, *parameters


def _pause(pause: Pause, caller: Caller) -> dict[str, Any]:
    reason = (
        f", by {pause.by}{': ' * bool(pause.note)}{Truncator(pause.note).chars(SHOWN_CHARACTERS)}"
        if sees_pauses(caller)
        else "."
    )
    return {
        "id": f"pause-{pause.pk}",
        "kind": "warning",
        "title": f"Paused: {pause}.",
        "text": printable(f"Since {format_second(pause.created_at)}{reason}"),
        "name": str(pause),
        "resume": caller.can("pause") and url("pause_resume", scope=pause.scope, name=pause.name or ""),
    }


def _fault(engine: Process) -> dict[str, Any]:
    """An engine that is ready has an error when its upstream refuses it."""
    return {
        "id": f"fault-{engine.pk}",
        "kind": "warning",
        "title": printable(f"An engine of {short_model(engine.model)} has a fault."),
        "text": printable(Truncator(engine.error or "").chars(SHOWN_CHARACTERS)),
    }


def _loss(loss: overview.Loss) -> dict[str, Any]:
    outcome = "Another engine serves the model now." if loss.is_replaced else "No engine serves the model now."
    return {
        "id": f"loss-{loss.engine.pk}",
        "kind": "warning" if loss.is_replaced else "danger",
        "title": printable(f"An engine of {short_model(loss.engine.model)} was lost. {outcome}"),
        "text": printable(
            f"{loss.engine} {Truncator(loss.cause.rstrip('.')).chars(SHOWN_CHARACTERS)} at {format_second(loss.at)}. "
            f"That makes {counted(loss.count, 'failure')} in 24 hours."
        ),
    }
