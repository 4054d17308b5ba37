"""The page that deletes users or groups. It says who loses what, and why a user who has records must stay."""

from collections.abc import Sequence
from typing import Any

from django.contrib import admin, messages
from django.contrib.auth.models import Group, User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import reverse

from requests_app.admin import questions
from requests_app.admin.edits import EditForm
from requests_app.admin.formats import counted, listed
from requests_app.admin.pages import caller_of, go_back, url
from requests_app.admin.questions import Touched
from requests_app.auth.callers import Actor
from requests_app.operations import accounts

INSTEAD = "To stop a user and their keys, clear their “Active” box. To remove their texts and name, erase them."


def page(
    http: HttpRequest, pages: admin.ModelAdmin, chosen: QuerySet[Any], back: str, carried: Sequence[Any] = ()
) -> HttpResponse:
    form, noun = EditForm(http, {}, {}, is_sent=questions.is_answer(http)), str(pages.opts.verbose_name)

    def delete(actor: Actor) -> tuple[list[str], list[Touched]]:
        doomed, touched = _plan(http, chosen)
        pages.log_deletions(http, chosen.filter(pk__in=[each.pk for each in doomed]))
        for account in doomed:
            accounts.delete(account, actor)
        return [str(each) for each in doomed], touched

    if form.is_valid() and (names := form.attempt(delete)):
        messages.success(
            http, f"Deleted the {noun} {names[0]}." if len(names) == 1 else f"Deleted {len(names)} {noun}s."
        )
        return go_back(http, back)
    doomed, touched = _plan(http, chosen)
    shown: dict[str, Any] = {
        "title": f"Delete {counted(len(doomed), noun)}",
        "lead": "This cannot be undone.",
        "form": form,
    }
    if not doomed:
        title = f"This {noun} cannot be deleted" if chosen.count() == 1 else f"These {noun}s cannot be deleted"
        shown = {"title": title, "lead": INSTEAD, "is_read_only": True, "form": ""}
        if (only := chosen.first()) and chosen.count() == 1 and pages.has_change_permission(http):
            shown["others"] = [("Edit the user", reverse("admin:auth_user_change", args=[only.pk]))]
        if caller_of(http).can("erase"):
            shown["others"] = [*shown.get("others", ()), ("Erase a person", url("erasureunderway_changelist"))]
    return questions.ask(http, touched, verb="Delete", carried=carried, back=back, **shown)


def _plan(http: HttpRequest, chosen: QuerySet[Any]) -> tuple[list[Any], list[Touched]]:
    found = list(chosen.order_by("pk"))
    if chosen.model is Group:
        members = User.objects.filter(groups__in=found).order_by("username").values_list("username", flat=True)
        named = Touched("These groups are deleted", [group.name for group in found])
        return found, [named, Touched("These users lose the permissions that they gave", list(members.distinct()))]
    reasons = {user: _why_kept(http, user) for user in found}
    doomed = [user for user in found if not reasons[user]]
    return doomed, [
        Touched("These users are deleted", [_with_ties(user) for user in doomed]),
        Touched("These must stay", [f"{user}: {reason}" for user, reason in reasons.items() if reason]),
    ]


def _why_kept(http: HttpRequest, user: User) -> str:
    if user.pk == http.user.pk:
        return "nobody can delete their own account"
    kept = accounts.kept_for(user)
    return f"Reins keeps their {listed(kept)}, which must go on naming them" if kept else ""


def _with_ties(user: User) -> str:
    ties = [f"their place in the team {name}" for name in sorted(user.memberships.values_list("team__name", flat=True))]
    ties += ["their link to single sign-on"] * user.identities.exists()
    return f"{user}, with {listed(ties)}" if ties else str(user)
