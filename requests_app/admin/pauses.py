from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.auth.models import User
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path

from requests_app.admin.actions import ActionsAdmin
from requests_app.admin.formats import format_second, listed
from requests_app.admin.forms import NoteForm
from requests_app.admin.pages import (
    buttons,
    caller_of,
    column,
    go_back,
    granted_by,
    in_words,
    render,
    url,
)
from requests_app.auth.callers import Actor
from requests_app.core.errors import ApiError
from requests_app.core.writer import write_urgent
from requests_app.models import ApiKey, Pause, Process
from requests_app.operations import pauses

MOST_OFFERED = 300  # of each kind of name
MOST_NAMED = 5


class PauseForm(NoteForm):
    field_order = ["scope", "name"]

    scope = forms.ChoiceField(choices=Pause.Scope.choices, label="What", initial=Pause.Scope.USER)
    name = forms.CharField(
        required=False,
        help_text="The user's name, or the key's or the engine's id.",
        widget=forms.TextInput({"list": "offers"}),
    )

    def clean(self) -> None:
        scope, name = self.cleaned_data.get("scope"), self.cleaned_data.get("name")
        if scope == Pause.Scope.ALL and name:
            self.add_error("name", "To choose everyone, leave the name empty.")
        elif scope and scope != Pause.Scope.ALL and name == "":
            self.add_error("name", f"Say which {scope}.")

    def selector(self) -> pauses.Selector:
        return {self.cleaned_data["scope"]: self.cleaned_data["name"] or True}


def describe_pause(selector: pauses.Selector, changed: bool, note: str) -> str:
    if changed:
        return f"Paused {_named(selector)}."
    return f"The pause of {_named(selector)} was already in force. {'It now has your note.' if note else ''}".strip()


def _named(selector: pauses.Selector) -> str:
    [(scope, name)] = selector.items()
    return "everyone" if scope == Pause.Scope.ALL else f"{scope} {name}"


def _pause(selector: pauses.Selector, actor: Actor) -> tuple[bool, str]:
    changed = pauses.pause(selector, actor)
    return changed, describe_pause(selector, changed, actor.note)


@transaction.atomic(savepoint=False)
def _resume(selector: pauses.Selector, actor: Actor) -> tuple[bool, str]:
    """Returns whether calls are now as the operator wants them, and a report."""
    changed, left = pauses.resume(selector, actor), [str(each) for each in pauses.still_affecting(selector)]
    name = _named(selector)
    if not left:
        return changed, f"Resumed {name}." if changed else f"Nothing changed: there was no pause of {name}."
    done = f"Lifted the pause of {name}." if changed else f"Nothing changed: there was no pause of {name}."
    more = [f"{len(left) - MOST_NAMED} more"] * (len(left) > MOST_NAMED)
    return False, f"{done} Calls are still refused for {listed(left[:MOST_NAMED] + more)}."


@admin.register(Pause)
class PauseAdmin(ActionsAdmin):
    list_display = ["paused", "since", "by", "why", "resume_link"]
    list_display_links = None
    empty_text = "Nothing is paused."
    has_add_permission = granted_by("pause")

    since = column("created_at", "since", format_second)
    by = column("by", "by")
    why = column("note", "note")

    def get_queryset(self, request: HttpRequest) -> Any:
        return Pause.in_force()

    def get_list_display(self, request: HttpRequest) -> Any:
        return self.list_display if caller_of(request).can("pause") else self.list_display[:-1]

    def get_urls(self) -> list[URLPattern]:
        resume = path("resume/", self.admin_site.admin_view(self.resume_view), name="requests_app_pause_resume")
        return [resume, *super().get_urls()]

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        lead = "New calls are refused, and admitted requests still finish. A paused engine takes no new work."
        return self._change(request, _pause, "Pause", lead)

    def resume_view(self, request: HttpRequest) -> HttpResponse:
        return self._change(request, _resume, "Resume", "This lifts one pause. Any others stay in force.")

    def _change(self, http: HttpRequest, change: Any, verb: str, lead: str) -> HttpResponse:
        caller = caller_of(http)
        caller.require("pause")
        form = PauseForm(http.POST if http.method == "POST" else None, initial=http.GET.dict())
        if form.is_valid():
            try:
                as_wanted, report = write_urgent(change, form.selector(), caller.as_actor(form.cleaned_data["note"]))
            except ApiError as error:
                form.add_error("name", in_words(error))
            else:
                self.message_user(http, report, messages.SUCCESS if as_wanted else messages.WARNING)
                return go_back(http, self.list_url(http))
        page = {"title": verb, "verb": verb, "lead": lead, "form": form, "offers": self._offers(http)}
        return render(http, "form", 400 if form.errors else 200, back=self.list_url(http), **page)

    def _offers(self, http: HttpRequest) -> list[tuple[str, str]]:
        if not caller_of(http).can("view_request"):
            return []
        users = User.objects.filter(is_active=True).order_by("username")[:MOST_OFFERED]
        keys = ApiKey.objects.working().select_related("user").order_by("-pk")[:MOST_OFFERED]
        engines = Process.objects.engines().living().values_list("public_id", "model")
        return [
            *((user.username, "user") for user in users),
            *((key.public_id, f"key {key.name}, of {key.user}") for key in keys),
            *((public_id, f"engine of {model}") for public_id, model in engines),
        ]

    def paused(self, pause: Pause) -> str:
        return f"key {pause.key}" if pause.key else str(pause)

    @admin.display(description="action")
    def resume_link(self, pause: Pause) -> str:
        return buttons(("Resume", url("pause_resume", scope=pause.scope, name=pause.name or ""), str(pause)))
