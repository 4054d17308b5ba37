from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html

from requests_app.admin.pages import (
    NoteForm,
    ReadOnlyAdmin,
    caller_of,
    column,
    format_time,
    go_back,
    granted_by,
    render,
)
from requests_app.core.errors import ApiError
from requests_app.core.writer import write_urgent
from requests_app.models import Pause
from requests_app.operations import pauses


class PauseForm(NoteForm):
    field_order = ["scope", "name"]

    scope = forms.ChoiceField(choices=Pause.Scope.choices, label="What", initial=Pause.Scope.USER)
    name = forms.CharField(required=False, help_text="The user's name, or the key's or the engine's id.")

    def selector(self) -> pauses.Selector:
        scope, name = self.cleaned_data["scope"], self.cleaned_data["name"]
        if scope == Pause.Scope.ALL and name:
            raise ApiError("invalid_value", "To choose everyone, leave the name empty.")
        return {scope: True if scope == Pause.Scope.ALL else name}


@admin.register(Pause)
class PauseAdmin(ReadOnlyAdmin):
    list_display = ["__str__", "since", "by", "why", "resume_link"]
    list_display_links = None
    has_add_permission = granted_by("pause")

    since = column("created_at", "since", format_time)
    by = column("actor", "by")
    why = column("note", "note")

    def get_queryset(self, request: HttpRequest) -> Any:
        return Pause.in_force()

    def get_urls(self) -> list[URLPattern]:
        resume = path("resume/", self.admin_site.admin_view(self.resume_view), name="requests_app_pause_resume")
        return [resume, *super().get_urls()]

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        lead = "New calls are refused, and admitted requests still finish. A paused engine takes no new work."
        return self._change(request, pauses.pause, "Pause", lead)

    def resume_view(self, request: HttpRequest) -> HttpResponse:
        return self._change(request, pauses.resume, "Resume", "This lifts one pause. Any others stay in force.")

    def _change(self, http: HttpRequest, change: Any, verb: str, lead: str) -> HttpResponse:
        caller = caller_of(http)
        caller.require("pause")
        form = PauseForm(http.POST if http.method == "POST" else None, initial=http.GET.dict())
        if form.is_valid():
            try:
                write_urgent(change, form.selector(), caller.as_actor(form.cleaned_data["note"]))
            except ApiError as error:
                form.add_error("name", error.message)
            else:
                self.message_user(http, f"{verb}d {form.cleaned_data['name'] or 'everyone'}.")
                return go_back(http, "admin:requests_app_pause_changelist")
        return render(http, "form", 400 if form.errors else 200, title=verb, opts=self.opts, form=form, lead=lead)

    @admin.display(description="")
    def resume_link(self, pause: Pause) -> str:
        query = {"scope": pause.scope, "name": pause.name or ""}
        return format_html('<a href="{}">Resume</a>', reverse("admin:requests_app_pause_resume", query=query))
