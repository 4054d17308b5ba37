"""Searches the audit trail for the words that its pages show. Sentences are not stored, so each word is translated."""

import json
import re
from functools import reduce
from operator import or_

from django.db.models import Q, QuerySet, Value
from django.db.models.functions import StrIndex, Substr
from django.db.models.lookups import In

from requests_app.models import ApiKey, AuditEntry, Mention, Request

Action = AuditEntry.Action
SEARCHED = 100_000  # entries at a time
MOST_WORDS = 16
SHORTEST_STEM = 4  # A word of a sentence is also found by its start, if that is this long.
KEY_FIELD, KEY_ID_LENGTH = '"key":"', len("key-0123456789ab")
REQUEST_ID = re.compile(r"([a-z]+[-_][0-9a-f]{24})(?:_[0-9]+)?")  # An abort's reply adds the number of each choice.

# Most sentences have some of these, so they are ignored beside other words.
FILLERS = re.compile("a|an|and|as|at|but|by|for|in|it|no|of|on|only|that|the|their|them|there|to|was|were|which|with")


def _is(*actions: str, having: str | None = None) -> Q:
    return Q(action__in=actions) & (Q(result__contains=having) if having else Q())


_REPEATED = Q(result__contains='"changed":false')
# The words that sentences.py adds to what an entry stores, with the entries whose sentences have them.
WORDS = {
    "aborted requests": _is(Action.ABORT) | Q(result__contains='"stopped":[{') | Q(selector__contains='"abort":true'),
    "choosing all live naming": _is(Action.ABORT),
    "cancelled batch batches": _is(Action.BATCH_CANCEL) | Q(result__contains='"cancelled":'),
    "paused": _is(Action.PAUSE, Action.MODEL_PAUSE),
    "resumed": _is(Action.RESUME, Action.MODEL_RESUME),
    "put sleep": _is(Action.MODEL_SLEEP),
    "woke": _is(Action.MODEL_WAKE),
    "cleared prefix cache": _is(Action.CACHE_RESET),
    "asked": _is(Action.WEIGHTS_UPDATE, Action.ADAPTER_LOAD),
    "new weights": _is(Action.WEIGHTS_UPDATE),
    "load": _is(Action.ADAPTER_LOAD),
    "unloaded": _is(Action.ADAPTER_UNLOAD),
    "copied database": _is(Action.DATABASE_COPY),
    "reloaded": _is(Action.CONFIG_RELOAD),
    "tried": _is(Action.CONFIG_RELOAD, having='"undone":'),
    "because load": _is(Action.CONFIG_RELOAD, having='"failed":'),
    "changed nothing": _is(Action.CONFIG_RELOAD, having="{}"),
    "yes": Q(result__contains=":true"),
    "everyone": _is(Action.PAUSE, Action.RESUME) & Q(selector__contains='"all":true'),
    "again": _REPEATED | _is(Action.WEBHOOK_RESEND),
    "nothing such": _REPEATED,
    "pause": _is(Action.RESUME) & _REPEATED,
    "created": _is(Action.KEY_CREATE, Action.TEAM_CREATE, Action.WEBHOOK_CREATE),
    "changed": _is(Action.KEY_CHANGE, Action.TEAM_CHANGE, Action.PRICE_CHANGE, Action.SIGN_IN),
    "revoked": _is(Action.KEY_REVOKE),
    "deleted": _is(Action.FILE_DELETE, Action.WEBHOOK_DELETE, Action.TEAM_DELETE),
    "exported including asking requests": _is(Action.EXPORT),
    "started": _is(Action.PRUNE_START),
    "prune pruned requests": _is(Action.PRUNE_START, Action.PRUNE),
    "stopped early": _is(Action.PRUNE, having='"complete":false'),
    "tell work everyone's team's": _is(Action.WEBHOOK_CREATE),
    "sent resent": _is(Action.WEBHOOK_RESEND),
    "price": _is(Action.PRICE_CHANGE),
    "set": _is(Action.PRICE_CHANGE, having='"before":null'),
    "removed": _is(Action.PRICE_CHANGE, having='"after":null'),
    "erased erasure covering texts some": _is(Action.ERASE),
    "signed first time access": _is(Action.SIGN_IN),
    "refused": _is(Action.SIGN_IN, having='"suspended":true'),
    "single sign-on": _is(Action.SIGN_IN) | _is(Action.ACCOUNT_CHANGE, having='linked":'),
    "forgetting failed sign-ins": _is(Action.ACCOUNT_CHANGE, having='"unlocked":'),
    "all": Q(result__contains='"models":null'),
    "never": Q(result__contains='"expires_at":null'),
}


def search(entries: QuerySet[AuditEntry], query: str) -> tuple[QuerySet[AuditEntry], AuditEntry | None]:
    """No index can find a word, so it reads only the newest entries. It also returns the newest that it left out.

    The record of an aborted request leads to its entry, however old that is.
    """
    if found := REQUEST_ID.fullmatch(query.strip()):
        stopped = Request.objects.filter(public_id=found[1]).values("audit_id")
        if pks := list(AuditEntry.objects.filter(public_id__in=stopped).values_list("pk", flat=True)):
            pks += Mention.objects.filter(request=found[1]).values_list("entry", flat=True)
            return entries.filter(pk__in=pks), None
    older = entries.order_by("-pk").only("created_at")[SEARCHED : SEARCHED + 1].first() if query.strip() else None
    return narrow(entries.filter(pk__gt=older.pk) if older else entries, query), older


def narrow(entries: QuerySet[AuditEntry], query: str) -> QuerySet[AuditEntry]:
    words = [REQUEST_ID.sub(r"\1", word.strip('“”",.:') or word) for word in query.split()]
    for word in ([each for each in words if not FILLERS.fullmatch(each.lower())] or words)[:MOST_WORDS]:
        entries = entries.filter(reduce(or_, [*_stored(word), *_said(word.lower()), *_of_keys_named(word)]))
    return entries


def _spellings(word: str) -> set[str]:
    """A database folds the case only of ASCII."""
    return {word} if word.isascii() else {word, word.lower(), word.upper(), word.capitalize()}


def _stored(word: str) -> list[Q]:
    plain = _spellings(word)
    escaped = {json.dumps(each)[1:-1] for each in plain}  # JSON is stored with escapes.
    if re.fullmatch(r"\d{1,3}(,\d{3})+", word):
        escaped.add(word.replace(",", ""))
    found = [Q(**{f"{name}__icontains": each}) for each in plain for name in ("public_id", "actor", "note")]
    return found + [Q(**{f"{name}__icontains": each}) for each in escaped for name in ("selector", "result")]


def _said(word: str) -> list[Q]:
    def has(words: str) -> bool:
        return any(each == word or (len(word) >= SHORTEST_STEM and each.startswith(word)) for each in words.split())

    return [entries for words, entries in WORDS.items() if has(words)]


def _of_keys_named(word: str) -> list[Q]:
    """The entries about a key that has this word in its name now."""
    keys = ApiKey.objects.filter(reduce(or_, [Q(name__icontains=each) for each in _spellings(word)]))
    if not keys.exists():
        return []
    named = Substr("selector", StrIndex("selector", Value(KEY_FIELD)) + len(KEY_FIELD), KEY_ID_LENGTH)
    return [Q(In(named, keys.values("public_id")))]
