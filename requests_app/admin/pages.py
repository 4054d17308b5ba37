"""What the admin's pages share, and the playground page."""

from collections.abc import Callable
from datetime import datetime
from functools import wraps
from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.urls import URLPattern
from django.utils.text import capfirst
from django.views.decorators.cache import never_cache

from requests_app.admission import catalog
from requests_app.auth.callers import Caller
from requests_app.core import limits
from requests_app.core.errors import ApiError
from requests_app.models.fields import printable


class NoteForm(forms.Form):
    note = forms.CharField(
        required=False,
        max_length=limits.NOTE_LENGTH,
        help_text="Why, for the audit trail.",
        widget=forms.TextInput({"size": 70}),
    )


def caller_of(http: HttpRequest) -> Caller:
    user: Any = http.user
    user = getattr(user, "_wrapped", user)
    return Caller(user, may_generate=user.is_staff)


def render(http: HttpRequest, template: str, status: int = 200, **page: Any) -> TemplateResponse:
    return TemplateResponse(http, f"reins/{template}.html", admin.site.each_context(http) | page, status=status)


def without_blanks(http: HttpRequest) -> HttpResponse | None:
    """Redirects to the URL without its empty parameters, if it has any: a form sends them, but filters refuse them."""
    query = http.GET.copy()
    blanks = [name for name, values in query.lists() if values == [""]]
    if http.method != "GET" or not blanks:
        return None
    for name in blanks:
        del query[name]
    return redirect(f"{http.path}?{query.urlencode()}")


def go_back(http: HttpRequest, otherwise: str) -> HttpResponse:
    return redirect("admin:index" if "from_dashboard" in http.POST else otherwise)


def format_time(at: datetime | None) -> str | None:
    return at.strftime("%Y-%m-%d %H:%M:%S.%f")[:-3] + " UTC" if at else None


def format_interval(start: datetime | None, end: datetime | None) -> str | None:
    if start is None or end is None:
        return None
    seconds = (end - start).total_seconds()
    return f"{1000 * seconds:.0f}\xa0ms" if seconds < 1 else f"{seconds:.1f}\xa0s"


def column(field: str, heading: str, show: Callable[[Any], Any] = printable, sortable: bool = False) -> Any:
    """Makes a ModelAdmin's method that shows one field, formatted by `show`, under another heading."""
    display = admin.display(description=heading, ordering=field if sortable else None)
    return display(lambda model_admin, row: show(getattr(row, field)) or None)


def granted_by(permission: str) -> Any:
    """Makes a ModelAdmin's `has_…_permission` method, which checks one of Reins' permissions."""
    return lambda model_admin, request, obj=None: caller_of(request).can(permission)


def _showing_api_errors(view: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a view, so that an ApiError becomes a page with the error's status and message."""

    @never_cache
    @wraps(view)
    def wrapper(http: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            return view(http, *args, **kwargs)
        except ApiError as error:
            return render(http, "refusal", error.status, title="That cannot be done", message=printable(error.message))

    return wrapper


class ReadOnlyAdmin(admin.ModelAdmin):
    """Nobody may add, edit or delete a row, not even a superuser, unless a subclass allows it."""

    list_title: str | None = None  # the model's plural name by default

    @property
    def urls(self) -> list[URLPattern]:
        patterns = self.get_urls()
        for pattern in patterns:
            pattern.callback = _showing_api_errors(pattern.callback)
        return patterns

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        return super().changelist_view(request, {"title": self.list_title or capfirst(self.opts.verbose_name_plural)})

    def _never(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_add_permission = has_change_permission = has_delete_permission = _never


def playground(http: HttpRequest) -> HttpResponse:
    models = [(each.name, "chat" in each.card.features) for each in catalog.served() if each.card.pooling is None]
    return render(http, "playground", title="Playground", models=models)
