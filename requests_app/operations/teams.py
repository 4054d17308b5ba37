"""Creating, changing and deleting teams, and setting prices."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import ProtectedError

from requests_app.auth.callers import Actor
from requests_app.core import database
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.lifecycle import gate
from requests_app.models import Membership, Price, Team
from requests_app.models.teams import LIMITS
from requests_app.operations import audit, key_changes
from requests_app.reporting.models import ModelNames, with_known_models

PRICES = ("input", "output", "cached_input")


@transaction.atomic(savepoint=False)
def create(name: str, values: Mapping[str, Any], actor: Actor) -> Team:
    """`values` may have its limits, and lists of the names of its `members` and `admins`."""
    values = with_known_models(values)
    team, is_new = Team.objects.get_or_create({key: values[key] for key in LIMITS if key in values}, name=name)
    if not is_new:
        raise ApiError("conflict", f"There is a team {quoted(name)} already.", "name")
    _set_people(team, {}, values.get("members", ()), values.get("admins", ()))
    audit.record(actor, audit.Action.TEAM_CREATE, {"team": name}, audit.as_json(values))
    return team


@transaction.atomic(savepoint=False)
def change(team: Team, values: Mapping[str, Any], actor: Actor) -> list[str]:
    """Changes what `values` has. Returns the fields that changed.

    An admin is always a member. Whoever is in neither list any more loses their keys of the team.
    """
    if "members" in values or "admins" in values:
        gate.lock_exclusive()  # as for any revocation
    team = locked(team)
    roles = dict(team.memberships.values_list("user__username", "is_admin"))
    before = {name: getattr(team, name) for name in LIMITS} | people(roles)
    after = before | with_known_models(values, team.models)
    after |= {"admins": sorted(set(after["admins"])), "members": sorted({*after["members"], *after["admins"]})}
    changed = [name for name in before if after[name] != before[name]]
    if limits := {name: after[name] for name in changed if name in LIMITS}:
        if actor.caller and not actor.caller.can("change_team"):
            message = "A team's admins manage its members and keys. Its limits need the permission `change_team`."
            raise ApiError("permission_denied", message, next(iter(limits)))
        Team.objects.filter(pk=team.pk).update(**limits)
    if changed:
        _require_may_add([name for name in after["members"] if name not in roles], after["admins"], actor)
        _set_people(team, roles, after["members"], after["admins"])
        result = {
            when: audit.as_json({n: state[n] for n in changed})
            for when, state in (("before", before), ("after", after))
        }
        audit.record(actor, audit.Action.TEAM_CHANGE, {"team": team.name}, result)
        for key in team.keys.filter(revoked_at=None).exclude(user__memberships__team=team).select_related("user"):
            key_changes.revoke(key, False, actor)
    return changed


def locked(team: Team) -> Team:
    """The team as it is now."""
    if (stored := Team.objects.select_for_update(no_key=True).filter(pk=team.pk).first()) is None:
        raise ApiError("not_found", f"The team {team} has been deleted.")
    return stored


def people(roles: Mapping[str, bool]) -> dict[str, list[str]]:
    """A team's `members`, which include its `admins`, from whether each is an admin."""
    return {"members": sorted(roles), "admins": sorted(name for name, is_admin in roles.items() if is_admin)}


@transaction.atomic(savepoint=False)
def delete(team: Team, actor: Actor) -> None:
    refusal = f"The team {team} has keys or records, which must keep its name. Remove its members instead."
    if team.keys.exists():
        raise ApiError("conflict", refusal)
    try:
        Team.objects.filter(pk=team.pk).delete()
    except ProtectedError:
        raise ApiError("conflict", refusal) from None
    audit.record(actor, audit.Action.TEAM_DELETE, {"team": team.name}, {})


@transaction.atomic(savepoint=False)
def set_price(model: str, prices: Mapping[str, Any] | None, actor: Actor) -> Price | None:
    """Sets or removes the price of the requests that are admitted from now on."""
    model, price = priced_name(model) if prices is None else ModelNames().known(model), None
    before = locked_price(model)
    if prices is None:
        Price.objects.filter(model=model).delete()
    else:
        prices = {**prices, "cached_input": prices.get("cached_input")}
        if (prices["cached_input"] or 0) > prices["input"]:  # a prompt is charged before it is known how much is cached
            raise invalid("cached_input", "cannot be more than `input`")
        price, _ = Price.objects.update_or_create(prices, model=model)
    if before != prices:
        result = {"before": before and audit.as_json(before), "after": prices and audit.as_json(prices)}
        audit.record(actor, audit.Action.PRICE_CHANGE, {"model": model}, result)
    return price


def locked_price(model: str) -> Any:
    """The model's amounts as they are now, or None."""
    database.advisory_lock("reins prices")  # A row that does not exist yet cannot be locked.
    return Price.objects.select_for_update().filter(model=model).values(*PRICES).first()


def priced_name(model: str) -> str:
    """The name under which the model's price is stored. A price may have outlived the name's meaning."""
    return model if Price.objects.filter(model=model).exists() else ModelNames().full(model)


def _require_may_add(names: Sequence[str], admins: Collection[str], actor: Actor) -> None:
    """A team's admins can make keys in a member's name, so they may add only the users whom they thereby create."""
    if actor.caller and not actor.caller.can("change_team"):
        for some in database.in_batches(names):
            if known := User.objects.filter(username__in=some).values_list("username", flat=True).first():
                message = f"{known} has an account already, so only an operator with `change_team` may add them."
                raise ApiError("permission_denied", message, "admins" if known in admins else "members")


def _set_people(team: Team, roles: Mapping[str, bool], members: Collection[str], admins: Collection[str]) -> None:
    wanted = dict.fromkeys(members, False) | dict.fromkeys(admins, True)
    for names in database.in_batches([name for name in roles if wanted.get(name) != roles[name]]):
        team.memberships.filter(user__username__in=names).delete()
    for names in database.in_batches([name for name in wanted if wanted[name] != roles.get(name)]):
        known = User.objects.in_bulk(names, field_name="username")
        users = [
            known.get(name) or key_changes.new_user(name, "admins" if wanted[name] else "members") for name in names
        ]
        Membership.objects.bulk_create(
            Membership(team=team, user=user, is_admin=wanted[name]) for name, user in zip(names, users, strict=True)
        )
