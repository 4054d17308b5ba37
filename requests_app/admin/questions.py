"""How the console asks before it does what cannot be undone.

A page lists what an action would touch, and its form carries that list under a signature. When the form comes back,
the action keeps to the list, or asks again if it cannot be done in part. So it never touches what was not shown.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.core import signing
from django.http import HttpRequest
from django.template.response import TemplateResponse

from requests_app.admin.pages import render
from requests_app.models.fields import printable

MOST_LINES = 200  # of each list on a page


@dataclass(frozen=True)
class Touched:
    """One list on a page that asks, such as the members who would be removed."""

    heading: str
    lines: Sequence[str]

    @property
    def first_lines(self) -> list[str | None]:
        return [printable(line) for line in self.lines[:MOST_LINES]]

    @property
    def more(self) -> int:
        return max(0, len(self.lines) - MOST_LINES)


def is_answer(http: HttpRequest) -> bool:
    return "confirmed" in http.POST


def seal(http: HttpRequest, shown: Any) -> str:
    """The value of a form's field `confirmed`. It holds only for this user, at this address with this query."""
    return signing.Signer(salt=_salt(http)).sign_object(shown, compress=True)


def agreed(http: HttpRequest) -> Any:
    """What was sealed in the form that has been sent, or None."""
    try:
        return signing.Signer(salt=_salt(http)).unsign_object(http.POST.get("confirmed", ""))
    except signing.BadSignature:
        return None


def has_agreed_to(http: HttpRequest, touched: Sequence[Touched]) -> bool:
    """Whether the page that was sent listed exactly this. Call it in the transaction that acts."""
    return agreed(http) == digest(touched)


def digest(touched: Sequence[Touched]) -> str:
    return hashlib.sha256(ascii([(each.heading, list(each.lines)) for each in touched]).encode()).hexdigest()


def ask(
    http: HttpRequest, touched: Sequence[Touched], shown: Any = None, template: str = "form", **page: Any
) -> TemplateResponse:
    """The page that asks. `shown` is what `agreed` will return, and by default suits `has_agreed_to`."""
    sealed, before = digest(touched) if shown is None else shown, agreed(http)
    page = {
        "button_class": "danger",
        "touched": [each for each in touched if each.lines],
        "has_changed": before is not None and before != sealed,
        "seal": seal(http, sealed),
    } | page
    return render(http, template, 400 if page.get("form") and page["form"].errors else 200, **page)


def selection(http: HttpRequest) -> list[tuple[str, str]]:
    """The fields of a list's form, which must be sent again with the answer."""
    names = ("action", "select_across", "_selected_action", "next")
    return [(name, value) for name in names for value in http.POST.getlist(name)]


def _salt(http: HttpRequest) -> str:
    return ascii(["reins question", http.user.pk, http.path, sorted(http.GET.lists())])
