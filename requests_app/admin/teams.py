"""The pages for teams."""

from collections.abc import Collection, Iterator
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import Count, Exists, OuterRef
from django.http import HttpRequest, HttpResponse

from requests_app.admin import questions
from requests_app.admin.actions import ActionsAdmin, row_action
from requests_app.admin.edits import EditForm
from requests_app.admin.formats import format_amount, listed
from requests_app.admin.forms import NamesField
from requests_app.admin.key_forms import blanked_by, describe_limits, limit_fields
from requests_app.admin.pages import caller_of, granted_by, granted_in_teams, url
from requests_app.admin.questions import Touched
from requests_app.auth.callers import Actor, Caller
from requests_app.core import database, limits
from requests_app.lifecycle import gate
from requests_app.models import ApiKey, Team
from requests_app.models.teams import LIMITS
from requests_app.operations import teams
from requests_app.reporting import usage

MOST_GUESSED = 10  # new names for which a similar user is looked for
MOST_COMPARED = 1000


@admin.register(Team)
class TeamAdmin(ActionsAdmin):
    list_display = ["name", "members", "spent", "quotas", "links"]
    list_per_page = 50
    search_fields = ["name"]
    empty_text = "There is no team yet. A team's keys share its limits and its budget."
    has_view_permission = granted_in_teams("view_team")
    has_add_permission = granted_by("change_team")

    def get_queryset(self, request: HttpRequest) -> Any:
        caller = caller_of(request)
        sees_all = caller.can("view_team") or caller.can("change_team")
        visible = Team.objects.all() if sees_all else Team.objects.filter(pk__in=caller.teams)
        has_keys = Exists(ApiKey.objects.filter(team=OuterRef("pk")))
        return visible.annotate(member_count=Count("memberships"), has_keys=has_keys).order_by("name")

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        caller_of(request).require("change_team")
        name = forms.SlugField(max_length=64, help_text="It cannot be changed later.")
        form = EditForm(request, {"name": name} | _team_fields(), {})

        def create(actor: Actor) -> tuple[Team, list[Touched]]:
            values = form.edited()
            new_users = _new_users(values, (), actor)
            return teams.create(values.pop("name"), values, actor), [new_users]

        if form.is_valid() and (team := form.attempt(create)):
            return self.done(request, f"Created the team {team}.")
        lead = "An empty limit is no limit."
        return form.page(title="Create a team", lead=lead, verb="Create", back=self.list_url(request))

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        caller, team, fields = caller_of(request), self.find(request, object_id), _team_fields()
        for name, field in fields.items():
            field.disabled = not caller.can_in(None if name in LIMITS else team.pk, "change_team")
        form = EditForm(request, fields, {name: getattr(team, name) for name in LIMITS} | _people(team))
        if not (may_change := caller.can_in(team.pk, "change_team")):
            del form.fields["note"]
        if request.method == "POST" and not may_change:
            caller.require("change_team")
        if form.is_valid() and (changed := form.attempt(lambda actor: _change(team, form, actor))) is not None:
            names = listed([f"“{form[name].label}”" for name in changed])
            return self.done(request, names and f"Changed {names} of the team {team}.")
        rule = (
            "Whoever is removed loses their keys of this team." if may_change else "You may see it, but not change it."
        )
        page = {"title": f"The team {team}", "lead": f"It has spent {self.spent(team)} this month. {rule}"}
        return form.page(verb="Save", is_read_only=not may_change, back=self.list_url(request), **page)

    @row_action("Delete", lambda caller, team: caller.can("change_team"), lambda team: not team.has_keys)
    def delete_row(self, request: HttpRequest, team: Team) -> HttpResponse:
        form = EditForm(request, {}, {})

        def members() -> list[Touched]:
            return [Touched("These users leave it, and keep their accounts", _people(team)["members"])]

        def delete(actor: Actor) -> tuple[None, list[Touched]]:
            gate.lock_exclusive()  # Every change of a team's people takes it.
            touched = members()
            teams.delete(team, actor)
            return None, touched

        if form.is_valid():
            form.attempt(delete)
        if form.is_saved:
            return self.done(request, f"Deleted the team {team}.")
        page = {"title": f"Delete the team {team}", "lead": "This cannot be undone.", "verb": "Delete"}
        return questions.ask(request, members(), form=form, back=self.list_url(request), **page)

    def row_links(self, caller: Caller, team: Any) -> Iterator[tuple[str, str]]:
        if team.has_keys and caller.can_in(team.pk, "view_request"):
            yield "Requests", url("request_changelist", team=team.name)
        if team.has_keys and (caller.can_in(team.pk, "view_apikey") or caller.can("change_apikey")):
            yield "Keys", url("apikey_changelist", team__id__exact=team.pk)

    def members(self, team: Any) -> int:
        return team.member_count

    @admin.display(description="spent this month")
    def spent(self, team: Team) -> str:
        budget = "" if team.budget_per_month is None else f" of {format_amount(team.budget_per_month)}"
        return format_amount(Decimal(usage.cost_this_month("team", team.pk, team.name))) + budget

    @admin.display(description="limits")
    def quotas(self, team: Team) -> str | None:
        return ", ".join(describe_limits(team)) or None


def _team_fields() -> dict[str, Any]:
    return {
        "members": NamesField(
            limits.TEAM_MEMBERS, "One user's name on each line. You are asked before a user is made."
        ),
        "admins": NamesField(limits.TEAM_MEMBERS, "They are members too. They manage its keys and see its requests."),
    } | limit_fields()


def _people(team: Team) -> dict[str, list[str]]:
    return teams.people(dict(team.memberships.values_list("user__username", "is_admin")))


def _change(team: Team, form: EditForm, actor: Actor) -> tuple[list[str], list[Touched]]:
    if not {"members", "admins"}.isdisjoint(form.changed_data):
        gate.lock_exclusive()  # Every change of a team's people takes it.
    stored = teams.locked(team)
    before = _people(team)
    values = form.edited(models=stored.models, **before)
    # Whoever is taken out of Members is no admin either, unless this very edit has moved them to Admins.
    if removed := set(before["members"]) - set(values.get("members", before["members"])):
        removed -= set(values.get("admins", ())) - set(form.shown("admins") or ())
        values["admins"] = [name for name in values.get("admins", before["admins"]) if name not in removed]
    keys = team.keys.filter(revoked_at=None).select_related("user").order_by("pk") if removed else ()
    touched = [
        _new_users(values, removed or before["members"], actor),
        Touched(
            "These users leave the team",
            [name + " (an admin)" * (name in before["admins"]) for name in sorted(removed)],
        ),
        Touched(
            "These keys are revoked for good", [f"{key}, of {key.user}" for key in keys if key.user.username in removed]
        ),
        blanked_by(values, stored),
    ]
    return teams.change(team, values, actor), touched


def _new_users(values: dict[str, Any], similar: Collection[str], actor: Actor) -> Touched:
    """A new name may be a mistyped one. Only an operator is told of users outside the team."""
    names = sorted({*values.get("members", ()), *values.get("admins", ())})
    users = User.objects.order_by("pk").values_list("username", flat=True)
    known = {name for some in database.in_batches(names) for name in users.filter(username__in=some)}
    new = [name for name in names if name not in known]
    sees_all = new and actor.caller and actor.caller.can("change_team")
    candidates = [*sorted(similar), *(users[:MOST_COMPARED] if sees_all else ())][:MOST_COMPARED]
    guesses = {name: get_close_matches(name, candidates, 1) for name in new[:MOST_GUESSED]}
    lines = [name + "".join(f" (did you mean {each}?)" for each in guesses.get(name, ())) for name in new]
    return Touched("There are no users by these names, so they are created", lines)
