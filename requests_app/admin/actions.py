"""The buttons in a list's rows. One rule both shows a button and guards its page, so none leads to a refusal."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern, path, reverse

from requests_app.admin.pages import ReadOnlyAdmin, buttons, caller_of, go_back, url
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError
from requests_app.models.fields import printable


@dataclass(frozen=True)
class RowAction:
    words: str
    allowed: Callable[[Caller, Any], bool]
    applies: Callable[[Any], bool]  # Only the button asks this. The page explains a row that has changed since.


def row_action(words: str, allowed: Callable[[Caller, Any], bool], applies: Callable[[Any], Any] = bool) -> Any:
    """Makes a method `NAME_row(request, row)` the page at `PK/NAME/`, with a button that opens it in a dialog."""

    def mark(view: Any) -> Any:
        view.action = RowAction(words, allowed, applies)
        return view

    return mark


def _as_text(name: Any) -> Callable[[Any], str | None]:
    def show(row: Any) -> str | None:
        return printable(str(getattr(row, name) or "")) or None

    show.__name__ = name
    return show


class ActionsAdmin(ReadOnlyAdmin):
    """Its column `links` has each row's buttons."""

    def row_links(self, caller: Caller, row: Any) -> Iterator[tuple[str, str]]:
        """The words and addresses of the buttons that only lead somewhere."""
        yield from ()

    def prepare_rows(self, request: HttpRequest, rows: Sequence[Any]) -> None:
        """Django gives a column only its row, so whatever else a column needs is put on the row."""
        for row in rows:
            row.viewer = caller_of(request)

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        changelist = super().get_changelist_instance(request)
        self.prepare_rows(request, list(changelist.result_list))
        return changelist

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        self.prepare_rows(request, [row := super().get_object(request, object_id, from_field)])
        return row

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        """Django would link to each related row, whether or not the viewer may open its page."""
        related = {each.name for each in self.opts.fields if each.is_relation}
        return [_as_text(name) if name in related else name for name in super().get_fields(request, obj)]

    def get_urls(self) -> list[URLPattern]:
        ours = [
            path(f"<str:object_id>/{name}/", self.admin_site.admin_view(self._act), {"name": name}, self._page(name))
            for name in self._row_actions
        ]
        return [*ours, *(each for each in super().get_urls() if each.name not in {own.name for own in ours})]

    def find(self, request: HttpRequest, object_id: str) -> Any:
        is_number = object_id.isdecimal() and len(object_id) < 19
        return get_object_or_404(self.get_queryset(request), pk=object_id if is_number else 0)

    def done(self, request: HttpRequest, change: str | None) -> HttpResponse:
        self.message_user(request, change or "Nothing was changed.", messages.SUCCESS if change else messages.WARNING)
        return go_back(request, self.list_url(request))

    def list_url(self, request: HttpRequest) -> str:
        """Someone may be allowed to add or change, and not to list."""
        may_list = self.has_view_or_change_permission(request)
        return url(f"{self.opts.model_name}_changelist") if may_list else reverse("admin:index")

    def offered(self, caller: Caller, row: Any) -> dict[str, tuple[str, str]]:
        """The words and the address of each action that the caller may take on the row, by its name."""
        return {
            name: (action.words, reverse(f"admin:{self._page(name)}", args=[row.pk]))
            for name, action in self._row_actions.items()
            if action.applies(row) and action.allowed(caller, row)
        }

    @admin.display(description="actions")
    def links(self, row: Any) -> str:
        plain = [(words, address, "") for words, address in self.row_links(row.viewer, row)]
        return buttons(*plain, *((*each, str(row)) for each in self.offered(row.viewer, row).values()))

    @cached_property
    def _row_actions(self) -> dict[str, RowAction]:
        names = (name for name in dir(type(self)) if name.endswith("_row"))
        return {name.removesuffix("_row"): getattr(self, name).action for name in names}

    def _page(self, name: str) -> str:
        return f"{self.opts.app_label}_{self.opts.model_name}_{name}"

    def _act(self, request: HttpRequest, object_id: str, name: str) -> HttpResponse:
        row, action = self.find(request, object_id), self._row_actions[name]
        if not action.allowed(caller_of(request), row):
            raise ApiError("permission_denied", f"Your account lacks the permission for “{action.words}” here.")
        return getattr(self, f"{name}_row")(request, row)
