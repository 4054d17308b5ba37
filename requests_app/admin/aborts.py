"""The admin's way to abort: ask first, then say what was stopped."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize
from django.template.response import TemplateResponse

from requests_app import lifecycle, limits
from requests_app.changes import Cause, Stopped
from requests_app.models import Request
from requests_app.models.requests import RequestQuerySet
from requests_app.writer import abort_now

LISTED = 20


class NoteForm(forms.Form):
    note = forms.CharField(
        required=False,
        max_length=limits.NOTE_LENGTH,
        help_text="Kept in the record of each request.",
        widget=forms.TextInput({"size": 70, "autofocus": True}),
    )


def confirm_then_abort(
    http: HttpRequest, requests: RequestQuerySet, title: str, back: str, **page: Any
) -> HttpResponse:
    confirmed = http.method == "POST" and "confirmed" in http.POST
    form = NoteForm(http.POST if confirmed else None)
    if confirmed and form.is_valid():
        user: Any = http.user
        stopped = abort_now(
            lifecycle.abort, requests, Cause.requested(user, Request.Via.ADMIN, form.cleaned_data["note"])
        )
        messages.add_message(http, messages.SUCCESS if stopped else messages.WARNING, _report(stopped))
        return redirect(back)

    live = requests.live()
    count = live.count()
    carried = ("action", "select_across", "_selected_action")  # what the list's form chose
    context = {
        "title": title,
        "opts": Request._meta,
        "form": form,
        "back": back,
        "count": count,
        "listed": live.select_related("user").order_by("-pk")[:LISTED],
        "unlisted": max(0, count - LISTED),
        "carried": [(name, value) for name in carried for value in http.POST.getlist(name)],
    }
    return TemplateResponse(http, "reins/confirm_abort.html", admin.site.each_context(http) | context | page)


def _report(stopped: list[Stopped]) -> str:
    if not stopped:
        return "Nothing was aborted: none of those requests was still live."
    named = ", ".join(f"{each.public_id} ({each.completion_tokens} tokens)" for each in stopped[:LISTED])
    more = f", and {len(stopped) - LISTED} more" if len(stopped) > LISTED else ""
    return f"Aborted {len(stopped)} request{pluralize(len(stopped))}: {named}{more}."
