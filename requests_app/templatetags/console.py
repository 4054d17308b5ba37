"""The console's template tags: a page's live parts, and the rows of Django's lists and read-only pages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from django import template
from django.contrib import admin
from django.db.models import Model
from django.utils.html import format_html, strip_tags
from django.utils.safestring import mark_safe
from django.utils.text import capfirst

register = template.Library()

_TIME = re.compile(r">(\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d UTC)<")
_IN_TWO_LINES = r'><span class="nowrap">\1</span> <div class="label nowrap">\2</div><'


@register.simple_block_tag(takes_context=True)
def live(context: template.Context, content: str, name: str) -> str:
    """Marks a part that the feed keeps up to date. The feed renders the page again, and collects `live_parts`."""
    if "live_parts" in context:
        context["live_parts"][name] = content
    return format_html('<div id="{}" data-live>{}</div>', name, content)


@dataclass(frozen=True)
class Row:
    key: str
    record: Any
    cells: list[str]
    errors: Any


@register.simple_tag
def list_rows(changes: Any, results: list[Any], headers: list[dict[str, Any]]) -> Iterator[Row]:
    """Gives each cell its column's name, which a phone shows in place of the headings. The tick box is left out."""
    labels = [format_html('<td data-label="{}"', capfirst(strip_tags(header["text"]))) for header in headers]
    for record, result in zip(changes.result_list, results, strict=True):
        columns = zip(changes.list_display, labels, result, strict=False)
        cells = [_cell(label, cell) for name, label, cell in columns if name != "action_checkbox"]
        yield Row(str(record.pk), record, cells, result.form and result.form.non_field_errors())


def _cell(opening: str, cell: str) -> str:
    """Django has escaped the cell's text, so only its own tags can match."""
    cell = opening + cell.removeprefix("<td") if cell.startswith("<td") else cell
    return mark_safe(_TIME.sub(_IN_TWO_LINES, cell) if " UTC<" in cell else cell)


@register.simple_tag(takes_context=True)
def facts(context: template.Context, form: Any) -> Iterator[tuple[str, str, Any]]:
    """The name, label and value of each read-only field that has a value.

    Django links to a related record whoever looks. Here it is only named to someone who may not open it.
    """
    for field in (field for fieldset in form for line in fieldset for field in line):
        name, value = field.field["name"], field.contents()
        related = getattr(form.form.instance, name, None)
        if isinstance(related, Model) and admin.site.is_registered(type(related)):
            pages = admin.site.get_model_admin(type(related))
            value = value if pages.has_view_permission(context["request"], related) else related
        if value not in ("", "None", field.empty_value_display):
            yield name, capfirst(field.field["label"]), value
