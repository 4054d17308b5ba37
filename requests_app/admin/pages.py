"""What the admin's own pages share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse

from requests_app.auth.callers import Caller
from requests_app.core import limits
from requests_app.core.errors import ApiError
from requests_app.core.printable import printable


class NoteForm(forms.Form):
    note = forms.CharField(
        required=False,
        max_length=limits.NOTE_LENGTH,
        help_text="Why, for the audit trail.",
        widget=forms.TextInput({"size": 70}),
    )


def caller_of(http: HttpRequest) -> Caller:
    user: Any = http.user
    return Caller(getattr(user, "_wrapped", user))


def render(http: HttpRequest, template: str, status: int = 200, **page: Any) -> TemplateResponse:
    return TemplateResponse(http, f"reins/{template}.html", admin.site.each_context(http) | page, status=status)


def explaining(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """For a ModelAdmin's view: a refusal is a page with the API's status and message."""

    @wraps(view)
    def explained(model_admin: Any, http: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            return view(model_admin, http, *args, **kwargs)
        except ApiError as error:
            return render(http, "refusal", error.status, title="That cannot be done", message=printable(error.message))

    return explained


def without_blanks(http: HttpRequest) -> HttpResponse | None:
    """A form sends its empty boxes too. This leads to the address that has only what was filled in."""
    query = http.GET.copy()
    blanks = [name for name, values in query.lists() if values == [""]]
    if http.method != "GET" or not blanks:
        return None
    for name in blanks:
        del query[name]
    return redirect(f"{http.path}?{query.urlencode()}")


def go_back(http: HttpRequest, otherwise: str) -> HttpResponse:
    return redirect("admin:index" if "from_dashboard" in http.POST else otherwise)
