"""Who may enter the console, and what every page has around it."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.contrib import admin
from django.contrib.auth.forms import AuthenticationForm
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import NoReverseMatch, get_script_prefix, is_valid_path, reverse
from django.utils.text import capfirst

from requests_app.admin import dashboard, notices
from requests_app.admin.pages import caller_of, showing_refusals
from requests_app.auth.callers import Caller

# The navigation's sections, with the pages in each by their models' names. Any other page goes under "More".
SECTIONS = {
    "Traffic": ("dashboard", "account", "request", "batch", "file", "conversation", "tally"),
    "Serving": ("modelcontrol", "adapter", "engine", "pause", "price", "webhook", "delivery"),
    "Access": ("apikey", "team", "user", "group", "identity"),
    "Records": ("auditentry", "erasureunderway"),
    "More": ("playground", "api"),
}
# The names of the pages that every active user may open, where they see only what is their own.
OPEN_PAGES = re.compile(
    r"requests_app_(batch|file|conversation|webhook|delivery)_\w+|account(-\w+)?|jsi18n|logout|password_change"
)


class Permissions:
    """Lets a template ask about a permission, as in `{% if can.pause %}`."""

    def __init__(self, check: Callable[[str], bool]) -> None:
        self._check = check

    def __getitem__(self, permission: str) -> bool:
        return self._check(permission)


class ConsoleSite(admin.AdminSite):
    site_header = site_title = "Reins"
    site_url = None
    enable_nav_sidebar = False
    login_form = AuthenticationForm  # Every active user may sign in, if only to their own page.

    def has_permission(self, request: Any) -> bool:
        if not request.user.is_active:
            return False
        caller: Any = caller_of(request)
        if not caller.user.is_staff:  # Django's own pages ask the user, and permissions count only for staff.
            caller.user.has_perm = caller.user.has_module_perms = lambda *asked, **named: False
        return _has_console(caller) or _is_open(request.resolver_match)

    def admin_view(self, view: Any, cacheable: bool = False) -> Any:
        return super().admin_view(view if cacheable else showing_refusals(view), cacheable)

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        """Only an app's own index needs it. For other pages, `each_context` has the navigation."""
        return super().get_app_list(request, app_label) if app_label else []

    def each_context(self, request: HttpRequest) -> dict[str, Any]:
        context = super().each_context(request)
        if not context["has_permission"]:
            return context
        caller = caller_of(request)
        return context | {
            "caller": caller,
            "can": Permissions(caller.can),
            "can_somewhere": Permissions(caller.can_somewhere),
            "navigation": cache(partial(self._navigation, request)),  # The frame asks for it several times.
            "notices": partial(notices.html, caller),
        }

    def index(self, request: HttpRequest, extra_context: Any = None) -> Any:
        return dashboard.page(request)

    def login(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        """Sends an ordinary user to their own page, unless they had asked for another that is open to them."""
        response, console = super().login(request, extra_context), reverse("admin:index")
        if not request.user.is_active or Caller.with_login(request.user):
            return response
        is_sent_on = response.status_code == 302 and response["Location"].startswith(console)
        if is_sent_on:
            path = urlsplit(response["Location"]).path.removeprefix(settings.REINS_PATH_PREFIX)
            is_sent_on = not _is_open(is_valid_path(path))
        only_wants_a_start = request.method == "GET" and request.GET.get("next", console) == console
        return redirect("account") if is_sent_on or only_wants_a_start else response

    def password_change(self, request: HttpRequest, extra_context: Any = None) -> Any:
        return redirect("account-password")

    def _navigation(self, request: HttpRequest) -> list[tuple[str, list[dict[str, Any]]]]:
        pages = {}
        for name, title, address in self._pages(request):
            is_current = request.path == address if name == "dashboard" else request.path.startswith(address)
            pages[name] = {"title": title, "url": address, "is_current": is_current}
        sections = {title: [pages.pop(name) for name in names if name in pages] for title, names in SECTIONS.items()}
        sections["More"][:0] = pages.values()
        return [(title, some) for title, some in sections.items() if some]

    def _pages(self, request: HttpRequest) -> Iterator[tuple[str, str, str]]:
        """The name, title and address of each page that the viewer may see."""
        caller, prefix = caller_of(request), get_script_prefix()
        if _has_console(caller):
            yield "dashboard", "Dashboard", reverse("admin:index")
        else:
            yield "account", "Keys and usage", reverse("account")
        for model_admin in self._registry.values():
            if model_admin.has_view_or_change_permission(request) and (page := _list_page(model_admin, prefix)):
                yield page
        if caller.may_generate:
            yield "playground", "Playground", reverse("playground")
        if _has_console(caller):
            yield "api", "API", f"{request.META['SCRIPT_NAME']}/api/docs/"


def _has_console(caller: Caller) -> bool:
    return caller.user.is_staff or bool(caller.teams)


def _is_open(match: Any) -> bool:
    return bool(match and OPEN_PAGES.fullmatch(match.url_name or ""))


@cache
def _list_page(model_admin: Any, prefix: str) -> tuple[str, str, str] | None:
    """The name, title and address of a model's list. The address depends on the script's `prefix`."""
    options = model_admin.opts
    title = getattr(model_admin, "list_title", None) or capfirst(options.verbose_name_plural)
    try:
        address = reverse(f"admin:{options.app_label}_{options.model_name}_changelist")
    except NoReverseMatch:
        return None
    is_ours = options.app_label in ("requests_app", "auth")
    return str(options.model_name if is_ours else options.label), str(title), address
