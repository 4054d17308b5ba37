"""Who may enter the console, and what every page has around it."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from django.contrib import admin
from django.contrib.auth.forms import AuthenticationForm
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import NoReverseMatch, reverse
from django.utils.text import capfirst

from requests_app.admin import dashboard, notices
from requests_app.admin.pages import caller_of, showing_refusals
from requests_app.auth.callers import Caller

# The navigation's sections, with the pages in each by their models' names. Any other page goes under "More".
SECTIONS = {
    "Traffic": ("dashboard", "request", "batch", "file", "tally"),
    "Serving": ("engine", "pause", "price", "webhook", "delivery"),
    "Access": ("apikey", "team", "user", "group", "identity"),
    "Records": ("auditentry", "erasureunderway"),
    "More": ("playground", "api"),
}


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
        return caller.user.is_staff or bool(caller.teams)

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
        """Sends whoever may not use the console to their own page."""
        response, console = super().login(request, extra_context), reverse("admin:index")
        if not request.user.is_active or Caller.with_login(request.user):
            return response
        is_sent_on = response.status_code == 302 and response["Location"].startswith(console)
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
        yield "dashboard", "Dashboard", reverse("admin:index")
        for model, model_admin in self._registry.items():
            if model_admin.has_view_or_change_permission(request):
                options = model._meta
                title = getattr(model_admin, "list_title", None) or capfirst(options.verbose_name_plural)
                try:
                    address = reverse(f"admin:{options.app_label}_{options.model_name}_changelist")
                except NoReverseMatch:
                    continue
                is_ours = options.app_label in ("requests_app", "auth")
                yield str(options.model_name if is_ours else options.label), str(title), address
        if caller_of(request).may_generate:
            yield "playground", "Playground", reverse("playground")
        yield "api", "API", f"{request.META['SCRIPT_NAME']}/api/docs/"
