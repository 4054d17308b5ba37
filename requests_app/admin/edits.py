"""Forms that change something stored. Each saves only what was edited since its page was first shown.

So it keeps what someone else changed meanwhile, even in the same list, and after any number of validation errors.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from django import forms
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.safestring import SafeString

from requests_app.admin import questions
from requests_app.admin.forms import NoteForm, add_error
from requests_app.admin.pages import caller_of, render
from requests_app.admin.questions import Touched
from requests_app.auth.callers import Actor
from requests_app.core.errors import ApiError
from requests_app.core.writer import writer

# It makes a change, and returns a result with whatever the change did that must be confirmed.
Change = Callable[[Actor], tuple[Any, Sequence[Touched]]]


class _ShownValue(forms.HiddenInput):
    """Each field has one of these, and Django would render three templates for it."""

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        return format_html('<input type="hidden" name="{}" value="{}">', name, self.format_value(value) or "")


def remember_shown_values(form: forms.BaseForm) -> None:
    """Makes `changed_data` compare with what the page first showed, and not with what is stored by now."""
    if form.is_bound and not any(name.startswith("initial-") for name in form.data):
        return
    data: Any = form.data.copy()  # type: ignore[attr-defined]
    for name, field in form.fields.items():
        field.show_hidden_initial = not field.disabled
        if field.hidden_widget is forms.HiddenInput:
            field.hidden_widget = _ShownValue
        # After Back, a browser would put the old page's values beside the new page's hidden ones.
        field.widget.attrs.setdefault("autocomplete", "off")
        if form.is_bound:
            # An empty list has no hidden input, and Django would then remember the ticks that were sent in its place.
            data.setlistdefault(f"initial-{name}", [])
    form.data = data


def shown_value(form: forms.BaseForm, name: str) -> Any:
    """What the field's widget held when the page was first shown."""
    field = form.fields[name]
    if not field.show_hidden_initial:
        return field.prepare_value(form[name].initial)
    return field.hidden_widget().value_from_datadict(form.data, form.files, f"initial-{name}")


def merged(stored: Iterable[str], shown: Iterable[str], sent: Iterable[str]) -> list[str]:
    """The stored list, with the additions and removals that turned `shown` into `sent`."""
    before, after = set(shown), dict.fromkeys(sent)
    kept = [each for each in stored if each in after or each not in before]
    return list(dict.fromkeys([*kept, *(each for each in after if each not in before)]))


class EditForm(NoteForm):
    def __init__(
        self, http: HttpRequest, fields: dict[str, Any], initial: dict[str, Any], is_sent: bool = True
    ) -> None:
        """`is_sent` is false for a POST that only asks for the page, as a list's action does."""
        super().__init__(http.POST if http.method == "POST" and is_sent else None, initial=initial, label_suffix="")
        self.fields = fields | self.fields
        self.http, self.is_saved = http, False
        self._to_confirm: Sequence[Touched] = ()
        remember_shown_values(self)

    def edited(self, **stored_lists: list[str] | None) -> dict[str, Any]:
        """The fields that were edited. Each list among them is merged with the stored one of its name."""
        values = {name: self.cleaned_data[name] for name in self.changed_data if name != "note"}
        for name, stored in stored_lists.items():
            if stored is not None and values.get(name) is not None:
                values[name] = merged(stored, self.shown(name) or (), values[name])
        return values

    def shown(self, name: str) -> Any:
        return self.fields[name].to_python(shown_value(self, name))

    def attempt(self, change: Change) -> Any:
        """Makes the change, and sets `is_saved`. A refusal becomes the form's error.

        A change that must be confirmed is rolled back unless the page has listed just that, and `page` then lists it.
        """
        actor = caller_of(self.http).as_actor(self.cleaned_data["note"])

        @transaction.atomic
        def write() -> tuple[Any, Sequence[Touched]]:
            result, touched = change(actor)
            if any(each.lines for each in touched) and not questions.has_agreed_to(self.http, touched):
                transaction.set_rollback(True)
                return None, touched
            return result, ()

        try:
            result, self._to_confirm = writer.submit(write).result()
        except ApiError as error:
            add_error(self, error)
            return None
        self.is_saved = not self._to_confirm
        return result

    def page(self, template: str = "form", **page: Any) -> HttpResponse:
        if self._to_confirm:
            page |= {"form": self, "verb": "Confirm and save", "asks_below": True}
            return questions.ask(self.http, self._to_confirm, template=template, **page)
        return render(self.http, template, 400 if self.errors else 200, form=self, **page)
