"""Says in a sentence what an entry of the audit trail records."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from django.utils.html import format_html, format_html_join
from django.utils.text import Truncator

from requests_app.admin.formats import counted, format_second, listed
from requests_app.models import AuditEntry
from requests_app.models.fields import printable
from requests_app.models.teams import LIMITS

Action = AuditEntry.Action
Values = Mapping[str, Any]
LONGEST_VALUE = 200
TIMES = ("_at", "after", "before")  # how the name of a field that holds a time ends
# What null stands for in each field. In any other, it is "none".
NULLS = dict.fromkeys(LIMITS, "no limit") | {"models": "all models", "min_priority": "any"}
NULLS |= {"expires_at": "never", "cached_input": "as for input"}


def sentence(entry: AuditEntry, key_name: str | None = None) -> str:
    """An entry of an unknown kind, or one that an erasure has emptied, is described by its fields."""
    try:
        selector = entry.selector
        if key_name and "name" not in entry.result:
            selector = selector | {"key": f"“{key_name}”, {selector['key']}"}
        done = _DONE[entry.action](selector, entry.result)
    except (LookupError, TypeError, ValueError, AttributeError):
        details = _fields({**(entry.selector or {}), **_without(entry.result or {}, "before", "after")})
        done = f"acted ({entry.get_action_display().lower()}){': ' * bool(details)}{details}"
    return printable(f"{entry.actor or 'Someone'} {done}.") or ""


def changes(entry: AuditEntry) -> list[tuple[str, str, str]]:
    """Each changed field, with its value before and after."""
    before, after = (
        found if isinstance(found := (entry.result or {}).get(when), dict) else {} for when in ("before", "after")
    )
    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    shown = [{name: _value(value, name) for name, value in values.items()} for values in (before, after)]
    return [(_words(name), shown[0].get(name, "none"), shown[1].get(name, "none")) for name in names]


def html(entry: AuditEntry, key_name: str | None = None) -> str:
    """The sentence, the changes and the note. `key_name` is the present name of the key that it is about."""
    changed = format_html_join("", "<li>{}: <del>{}</del> → <ins>{}</ins></li>", changes(entry))
    return format_html(
        '<span class="sentence">{}</span>{}{}',
        sentence(entry, key_name),
        changed and format_html('<ul class="changes">{}</ul>', changed),
        entry.note and format_html('<div class="note">“{}”</div>', printable(entry.note)),
    )


def _words(name: str) -> str:
    return printable(name.replace("_", " ")) or ""


def _value(value: Any, name: str = "") -> str:
    if value is None:
        return NULLS.get(name, "none")
    if name.endswith(TIMES) and isinstance(value, str) and len(value) > len("2030-01-31"):
        with suppress(ValueError, OverflowError):
            at = datetime.fromisoformat(value)
            return format_second(at.astimezone(UTC) if at.tzinfo else at) or ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        text = ", ".join(map(_value, value[:50]))
    elif isinstance(value, dict):
        text = _fields(value)
    else:
        text = f"{value:,}" if isinstance(value, int) else value if isinstance(value, str) else json.dumps(value)
    return printable(Truncator(text).chars(LONGEST_VALUE) if len(text) > LONGEST_VALUE else text) or "none"


def _fields(values: Values) -> str:
    return listed([f"{_words(name)} {_value(value, name)}" for name, value in values.items()])


def _without(values: Values, *names: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _with(values: Values, word: str = "with") -> str:
    return f" {word} {_fields(values)}" if values else ""


def _stopped(result: Values) -> str:
    batches = result.get("cancelled")
    requests = counted(len(result["stopped"]), "request")
    return f"{requests} and cancelled {counted(len(batches), 'batch', 'batches')}" if batches else requests


def _abort(selector: Values, result: Values) -> str:
    if "req_ids" in selector:
        chosen = f", naming {_value(selector['req_ids'])}{_with(_without(selector, 'req_ids'))}"
    else:
        filters = selector.get("filters", _without(selector, "stop_all"))
        chosen = f", choosing all{_with(filters)}" if filters else ", choosing all that were live"
    return f"aborted {_stopped(result)}{chosen}"


def _paused(selector: Values) -> str:
    return "everyone" if "all" in selector else _fields(selector)


def _pause(selector: Values, result: Values) -> str:
    if result["changed"]:
        return f"paused {_paused(selector)}"
    return (
        f"paused {_paused(selector)} again, which changed {'only the note' if 'note_changed' in result else 'nothing'}"
    )


def _resume(selector: Values, result: Values) -> str:
    return f"resumed {_paused(selector)}{'' if result['changed'] else ', but there was no such pause'}"


def _key(selector: Values) -> str:
    return f"{selector['key']} of {selector['user']}" + (f" in team {selector['team']}" if selector.get("team") else "")


def _key_create(selector: Values, result: Values) -> str:
    terms = _without(result, "name", "team", "new_user", "made_operator")
    terms = {name: value for name, value in terms.items() if (name, value) != ("min_priority", 0)}
    also = {"new_user": ", and created that user", "made_operator": ", and made them an operator"}
    named = f"“{result['name']}”, " if "name" in result else ""
    return f"created the key {named}{_key(selector)}{_with(terms)}" + "".join(also[n] for n in also if result.get(n))


def _key_revoke(selector: Values, result: Values) -> str:
    done = f"revoked the key {_key(selector)}{'' if result['changed'] else ' again'}"
    return f"{done}, and aborted {_stopped(result)}" if selector.get("abort") else done


def _account(selector: Values, result: Values) -> str:
    account = f"the {_fields(selector)}"
    if "linked" in result:
        return f"linked {account} to single sign-on at {result['linked']}"
    if "unlinked" in result:
        return f"unlinked {account} from single sign-on{_with(_without(result, 'unlinked'))}"
    if "unlocked" in result:
        return f"unlocked {account}, forgetting {counted(result['unlocked'], 'failed sign-in')}"
    if result.get("password_disabled"):
        return f"disabled the password of {account}"
    if result.get("created") or result.get("deleted"):
        rights = {name: value for name, value in _without(result, "created", "deleted", "is_active").items() if value}
        return f"{'created' if result.get('created') else 'deleted'} {account}{_with(rights)}"
    return f"changed the {listed([str(name).lower() for name in result['changed']])} of {account}"


def _export(selector: Values, result: Values) -> str:
    included = {"all": ", including their texts,", "own": ", with only their own texts,"}
    # An entry without the field does not know what its actor was allowed to read.
    texts = (
        included.get(result.get("texts", ""), ", asking for their texts,") if selector.get("texts") == "true" else ""
    )
    filters = _without(selector, "texts", "excel", "columns")
    return f"exported {result.get('report', 'requests')}{texts} as {result['format'].upper()}{_with(filters, 'for')}"


def _prune(selector: Values, result: Values) -> str:
    done = [f"{verb} {counted(result[verb], 'request')}" for verb in ("blanked", "deleted") if verb in result]
    return f"{listed(done)} in a prune{_with(selector)}{'' if result['complete'] else ', which stopped early'}"


def _plain(verb: str) -> Callable[[Values, Values], str]:
    """For an action whose selector names its object, as in `{"team": NAME}`."""

    def describe(selector: Values, result: Values) -> str:
        details = _without(result, "before", "after", "stopped", "changed", *selector)
        done = f"{verb} {_fields(selector)}{_with(details)}{' again' * (result.get('changed') is False)}"
        return f"{done}, and aborted {_stopped(result)}" if result.get("stopped") else done

    return describe


def _price(selector: Values, result: Values) -> str:
    verb = "removed" if not result["after"] else "changed" if result["before"] else "set"
    return f"{verb} the price of the {_fields(selector)}"


def _webhook_create(selector: Values, result: Values) -> str:
    whose = {"own": "their own work", "team": "a team's work", "all": "everyone's work"}[result["scope"]]
    return (
        f"created the webhook {selector['webhook']}, to tell {result['host']} of {listed(result['events'])} in {whose}"
    )


def _erase(selector: Values, result: Values) -> str:
    """The entry cannot say whom it erased."""
    what = {"end_user": "an end user", "user": "a user", "req_ids": "the texts of some requests"}[selector["erased"]]
    counts = [counted(result[f"{noun.replace(' ', '_')}s"], noun) for noun in ("request", "file", "file line")]
    aborted = f", and aborted {_stopped(result)}" if result.get("stopped") or result.get("cancelled") else ""
    return f"erased {what}, covering {listed(counts)}{aborted}"


def _sign_in(selector: Values, result: Values) -> str:
    done = f"signed in by single sign-on{' for the first time' * bool(result.get('created'))}"
    if result.get("suspended"):
        done = "was refused by single sign-on"
    rights = _without(result, "created")
    return f"{done}, which changed their access: {_fields(rights)}" if rights else done


def _halt(done: str) -> Callable[[Values, Values], str]:
    def describe(selector: Values, result: Values) -> str:
        aborted = f", which aborted {_stopped(result)}" if "stopped" in result else ""
        return done.format(selector["model"]) + _with(_without(result, "stopped")) + aborted

    return describe


def _reload(selector: Values, result: Values) -> str:
    if "undone" in result:
        cause = f" because {result['failed']} failed to load" if "failed" in result else ""
        return f"tried to reload {selector['config']}, which was undone{cause}"
    return f"reloaded {selector['config']}, which {_fields(result) if result else 'changed nothing'}"


_DONE: dict[str, Callable[[Values, Values], str]] = {
    Action.ABORT: _abort,
    Action.PAUSE: _pause,
    Action.RESUME: _resume,
    Action.KEY_CREATE: _key_create,
    Action.KEY_CHANGE: lambda selector, result: f"changed the key {_key(selector)}",
    Action.KEY_REVOKE: _key_revoke,
    Action.ACCOUNT_CHANGE: _account,
    Action.EXPORT: _export,
    Action.PRUNE_START: lambda selector, result: f"started a prune{_with(selector)}",
    Action.PRUNE: _prune,
    Action.BATCH_CANCEL: _plain("cancelled the"),
    Action.FILE_DELETE: lambda selector, result: f"deleted the file {selector['file']} of {selector['user']}",
    Action.WEBHOOK_CREATE: _webhook_create,
    Action.WEBHOOK_DELETE: lambda selector, result: f"deleted the webhook {selector['webhook']} of {selector['user']}",
    Action.WEBHOOK_RESEND: lambda selector, result: (
        f"sent the event {selector['event']} again to {selector['webhook']}"
    ),
    Action.TEAM_CREATE: _plain("created the"),
    Action.TEAM_CHANGE: _plain("changed the"),
    Action.TEAM_DELETE: _plain("deleted the"),
    Action.PRICE_CHANGE: _price,
    Action.ERASE: _erase,
    Action.SIGN_IN: _sign_in,
    Action.MODEL_PAUSE: _halt("paused the model {}"),
    Action.MODEL_SLEEP: _halt("put the model {} to sleep"),
    Action.MODEL_RESUME: _plain("resumed the"),
    Action.MODEL_WAKE: _plain("woke the"),
    Action.CACHE_RESET: _plain("cleared the prefix cache of the"),
    Action.WEIGHTS_UPDATE: lambda selector, result: f"asked for new weights for {selector['model']}{_with(result)}",
    Action.ADAPTER_LOAD: lambda selector, result: f"asked to load the adapter {selector['adapter']}{_with(result)}",
    Action.ADAPTER_UNLOAD: _plain("unloaded the"),
    Action.DATABASE_COPY: lambda selector, result: (
        f"copied the database {selector['from']} to {selector['to']}{_with(result)}"
    ),
    Action.CONFIG_RELOAD: _reload,
}
