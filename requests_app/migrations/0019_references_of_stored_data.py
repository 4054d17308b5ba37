"""Gives the audit trail, pauses and results of batches the references by which an erasure finds a person."""

import json
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from django.db import migrations
from django.db.models import Count, Exists, F, OuterRef, Q, Subquery, Sum
from django.db.models.functions import TruncDate

from requests_app.core.trail_names import Name, names_in

ERASED = "[erased]"
SUMS = ("requests", "prompt_tokens", "completion_tokens", "cost_micros", "cost_picos")


def table(apps: Any, name: str) -> Any:
    return apps.get_model(name if "." in name else f"requests_app.{name}")._default_manager


class Accounts:
    """Who had which name when. Accounts may have been renamed or deleted, and their names given to others."""

    def __init__(self, apps: Any) -> None:
        self.key_owners = dict(table(apps, "ApiKey").values_list("public_id", "user"))
        self._since: dict[str, dict[int, datetime]] = defaultdict(dict)
        seen = table(apps, "admin.LogEntry").filter(content_type__model="user", content_type__app_label="auth")
        for name, pk, at in seen.values_list("object_repr", "object_id", "action_time"):
            self._saw(name, int(pk), at)
        renamings = []
        columns = "actor", "user", "selector", "result", "created_at"
        for actor, pk, selector, result, at in table(apps, "AuditEntry").values_list(*columns).iterator():
            self._saw(actor, pk, at)
            if {"key", "user"} <= selector.keys() and "stopped" not in result:  # An abort may pair any two.
                self._saw(selector["user"], self.key_owners.get(selector["key"]), at)
            if "username" in (result.get("before") or {}):
                renamings.append((result["before"]["username"], selector["user"], at))
        joined = {}
        for name, pk, joined[pk] in table(apps, "auth.User").values_list("username", "pk", "date_joined"):
            self._since[name].setdefault(pk, joined[pk])
        for old, new, at in sorted(renamings, key=lambda each: each[2], reverse=True):
            # Django's own log of the change comes just after the trail's entry.
            pk = min(self._since[new], key=lambda pk: abs(self._since[new][pk] - at), default=None)
            self._saw(new, pk, at)
            if pk and pk not in self._since[old]:
                self._saw(old, pk, joined.get(pk, at))
        first_names: dict[int, str] = {}
        history = [(at, name, pk) for name, holders in self._since.items() for pk, at in holders.items()]
        for _, name, pk in sorted(history):  # An account had its first name from when it was made.
            if first_names.setdefault(pk, name) == name:
                self._saw(name, pk, joined.get(pk, self._since[name][pk]))

    def _saw(self, name: str, pk: int | None, at: datetime) -> None:
        if pk:
            self._since[name][pk] = min(at, self._since[name].get(pk, at))

    def named(self, name: str, at: datetime) -> int | None:
        holders = sorted((since, pk) for pk, since in self._since.get(name, {}).items())
        earlier = [pk for since, pk in holders if since <= at]
        return earlier[-1] if earlier else holders[0][1] if holders else None


def find_mentions(apps: Any, schema_editor: Any) -> None:
    accounts, mentions = Accounts(apps), table(apps, "Mention")
    batch_owners = dict(table(apps, "Batch").values_list("public_id", "user"))

    def whom(name: Name, at: datetime) -> Iterator[dict[str, Any]]:
        if name.kind in ("end_user", "request"):
            yield {name.kind: name.name}
        elif name.kind == "search":
            term = name.name.strip()
            yield from ({"request": term}, {"user_id": accounts.named(term, at)})
            if table(apps, "Request").filter(end_user=term).exists():
                yield {"end_user": term}
            if term.isprintable():
                yield from table(apps, "ApiKey").filter(name=term).values("user_id").distinct()
        elif name.kind == "account":
            yield {"user_id": accounts.named(name.name, at)}
        else:
            yield {"user_id": (accounts.key_owners if name.kind == "key" else batch_owners).get(name.name)}

    entries, last = table(apps, "AuditEntry").order_by("pk"), 0
    while some := list(entries.filter(pk__gt=last)[:200]):
        found = [
            mentions.model(entry=entry, path=name.path, is_subject=name.is_subject, **tie)
            for entry in some
            for name in names_in(entry.selector, entry.result, entry.note not in ("", ERASED))
            for tie in whom(name, entry.created_at)
            if set(tie.values()).isdisjoint([None, ERASED])
        ]
        mentions.bulk_create(found, batch_size=500)
        last = some[-1].pk


def find_authors(apps: Any, schema_editor: Any) -> None:
    table(apps, "Request").filter(aborter__isnull=False).update(aborted_by=None)
    pauses, entries = table(apps, "Pause"), table(apps, "AuditEntry").filter(action="pause")
    for pause in list(pauses.all()):
        made = entries.filter(actor=pause.actor, created_at__gte=pause.created_at).order_by("pk").first()
        if made and made.user_id:
            pauses.filter(pk=pause.pk).update(author=made.user_id, actor="")


def find_previous_responses(apps: Any, schema_editor: Any) -> None:
    requests, bodies = table(apps, "Request"), table(apps, "Body")
    naming = bodies.filter(request__endpoint="responses", input__contains="previous_response_id")
    for pk in list(naming.exclude(request__status="rejected").values_list("pk", flat=True)):
        previous = bodies.values_list("input", flat=True).get(pk=pk).get("previous_response_id")
        requests.filter(pk=pk).update(continues=previous or None)


def name_lines_that_never_started(apps: Any, schema_editor: Any) -> None:
    """Such a result gets the end user of its input line. If that line has been erased, the result now is too."""
    lines, files = table(apps, "FileLine"), table(apps, "File")
    stopped = table(apps, "Batch").filter(stopping_at__isnull=False)
    for source, errors in list(stopped.values_list("input_file", "error_file")):
        inputs = lines.filter(file=source, position=OuterRef("position"))
        results = lines.filter(file=errors, end_user=None)
        results.filter(Exists(inputs.exclude(end_user=None))).update(end_user=Subquery(inputs.values("end_user")))
        for line in list(lines.filter(file=source, custom_id__startswith="erased-")):
            result = results.filter(position=line.position).first()
            if result and json.loads(bytes(line.data).decode("utf-8-sig")).get("erased") is True:
                lines.filter(pk=result.pk).update(data=line.data, size=line.size, custom_id=line.custom_id)
                files.filter(pk=errors).update(bytes=F("bytes") + line.size - result.size)


def return_shares(apps: Any, schema_editor: Any) -> None:
    """An erasure could count a request under no end user while its record kept one. Those amounts go back."""
    if not table(apps, "AuditEntry").filter(action="erase").exists():
        return
    tallies = table(apps, "Tally").filter(by_end_user=True)
    groups = table(apps, "Request").filter(settled=True, end_user__isnull=False)
    groups = groups.values_list(
        "end_user", TruncDate("created_at"), "user", "status", "key__public_id", "team__name", "model"
    )
    sums = [
        Count("pk"),
        Sum("prompt_tokens", filter=Q(started_at__isnull=False), default=0),
        Sum("completion_tokens"),
        Sum(F("cost") / 10**6, default=0),
        Sum(F("cost") % 10**6, default=0),
    ]
    columns = "end_user", "day", "user_id", "status", "key", "team", "model"
    stored = {row[:7]: row[7:] for row in tallies.exclude(end_user="").values_list(*columns, *SUMS)}
    for row in list(groups.annotate(**{f"sum_{index}": each for index, each in enumerate(sums)})):
        key = tuple("" if value is None else value for value in row[:7])
        short = {
            n: max(0, int(whole) - has) for n, whole, has in zip(SUMS, row[7:], stored.get(key, [0] * 5), strict=True)
        }
        named = dict(zip(columns, key, strict=True))
        nobody = tallies.filter(**named | {"end_user": ""}, **{f"{name}__gte": short[name] for name in SUMS})
        if any(short.values()) and nobody.update(**{name: F(name) - short[name] for name in SUMS}):
            tallies.get_or_create(dict.fromkeys(SUMS, 0), by_end_user=True, **named)
            tallies.filter(**named).update(**{name: F(name) + short[name] for name in SUMS})
    tallies.filter(**dict.fromkeys(SUMS, 0)).delete()


class Migration(migrations.Migration):
    dependencies = [("requests_app", "0018_mentions"), ("admin", "0003_logentry_add_action_flag_choices")]
    operations = [
        migrations.RunPython(step)
        for step in (find_mentions, find_authors, find_previous_responses, name_lines_that_never_started, return_shares)
    ]
