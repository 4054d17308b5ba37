"""What the admin's pages share, and the playground page."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, reverse
from django.utils.html import format_html, format_html_join
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.text import capfirst
from django.views.decorators.cache import never_cache

from requests_app.admission import catalog
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError
from requests_app.models.fields import printable

TITLES = {403: "You may not do that", 404: "There is no such page"}


class ClampingPaginator(Paginator):
    """Gives the last page for one past the end, which a list reaches when its rows go away."""

    def validate_number(self, number: Any) -> int:
        return min(max(1, int(number)), self.num_pages)


def caller_of(http: Any) -> Caller:
    """There is one for each call, so that its teams are read once."""
    if not hasattr(http, "caller"):
        user = getattr(http.user, "_wrapped", http.user) if http.user.is_active else http.user
        http.caller = Caller(user, may_generate=user.is_staff)
    return http.caller


def require_somewhere(http: HttpRequest, permission: str) -> Caller:
    """Refuses whoever neither has the permission nor is a team's admin."""
    if not (caller := caller_of(http)).can_somewhere(permission):
        caller.require(permission)
    return caller


def render(http: HttpRequest, template: str, status: int = 200, **page: Any) -> TemplateResponse:
    return TemplateResponse(http, f"reins/{template}.html", admin.site.each_context(http) | page, status=status)


def url(page: str, *args: Any, **query: Any) -> str:
    """The address of one of this app's admin pages, as in `url("request_changelist", user="ana")`."""
    return reverse(f"admin:requests_app_{page}", args=args, query=query)


def go_back(http: HttpRequest, otherwise: str) -> HttpResponse:
    """Redirects to the page on which the form was opened as a dialog, if it was."""
    origin = http.POST.get("next", "")
    return redirect(origin if origin.startswith("/") and url_has_allowed_host_and_scheme(origin, None) else otherwise)


def column(field: str, heading: str, show: Callable[[Any], Any] = printable, sortable: bool = False) -> Any:
    """Makes a ModelAdmin's method that shows one field, formatted by `show`, under another heading."""
    display = admin.display(description=heading, ordering=field if sortable else None)
    return display(lambda model_admin, row: show(getattr(row, field)) or None)


def buttons(*links: tuple[str, str, str]) -> str:
    """A row's buttons, each given as its words, its address and the row's name. One with a name opens a dialog."""
    plain, asking = (
        '<a class="btn" href="{1}">{0}</a>',
        '<a class="btn" data-dialog href="{1}" aria-label="{0} {2}">{0}</a>',
    )
    return format_html_join(" ", "{}", ([format_html(asking if link[2] else plain, *link)] for link in links))


def granted_by(permission: str) -> Any:
    """Makes a ModelAdmin's `has_…_permission` method, which checks one of Reins' permissions."""
    return lambda model_admin, request, obj=None: caller_of(request).can(permission)


def granted_in_teams(permission: str) -> Any:
    """Like `granted_by`, but a team's admin passes too. The page must then keep to `Caller.reach`."""
    return lambda model_admin, request, obj=None: caller_of(request).can_somewhere(permission)


def granted_to_all(model_admin: Any, request: HttpRequest, obj: Any = None) -> bool:
    """For what anyone may have of their own. The page must keep to `Caller.reach`, and be in `site.OPEN_PAGES`."""
    return True


def in_words(error: ApiError, form: forms.BaseForm | None = None) -> str:
    """An API's message, with each field under the name that a page gives it."""

    def label(found: re.Match[str]) -> str:
        field = form[found[1]] if form and found[1] in form.fields else None
        return f"“{field.label if field else capfirst(found[1].replace('_', ' '))}”"

    if error.code == "permission_denied":  # It names a permission, which keeps the manual's name.
        return printable(error.message.replace("`", "")) or ""
    return printable(re.sub(r"`(\w+)`", label, error.message)) or ""


def showing_refusals(view: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a view, so that a refusal becomes a page of the console that says why."""

    @never_cache
    @wraps(view)
    def wrapper(http: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            return view(http, *args, **kwargs)
        except ApiError as error:
            status, message = error.status, in_words(error)
        except PermissionDenied:
            status, message = 403, "Your account does not have the permission for this page."
        except Http404:
            status, message = 404, "The address may be mistyped, or what it names may have been deleted."
        return render(http, "refusal", status, title=TITLES.get(status, "That cannot be done"), message=message)

    return wrapper


class ReadOnlyAdmin(admin.ModelAdmin):
    """Nobody may add, edit or delete a row, not even a superuser, unless a subclass allows it."""

    list_title: str | None = None  # the model's plural name by default
    paginator = ClampingPaginator
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False  # No page shows it.

    @property
    def urls(self) -> list[URLPattern]:
        patterns = self.get_urls()
        for pattern in patterns:
            pattern.callback = showing_refusals(pattern.callback)
        return patterns

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        title = self.list_title or capfirst(self.opts.verbose_name_plural)
        return super().changelist_view(request, {"title": title} | (extra_context or {}))

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        if not object_id.isprintable() or (found := super().get_object(request, object_id, from_field)) is None:
            raise Http404
        return found

    def _never(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_add_permission = has_change_permission = has_delete_permission = _never


def playground(http: HttpRequest) -> HttpResponse:
    caller_of(http).require_generation()
    models = [(each.name, "chat" in each.card.features) for each in catalog.served() if each.card.pooling is None]
    return render(http, "playground", title="Playground", models=models)
