"""The fields that the console's forms share, and what keeps a form that is sent twice from acting twice."""

import hashlib
from typing import Any

from django import forms
from django.http import HttpRequest
from django.utils import timezone

from requests_app.admin.pages import caller_of, in_words
from requests_app.core import limits
from requests_app.core.errors import ApiError
from requests_app.models import IdempotencyKey


class NoteForm(forms.Form):
    note = forms.CharField(
        required=False,
        max_length=limits.NOTE_LENGTH,
        label_suffix="",
        help_text="Why, for the audit trail.",
        widget=forms.TextInput({"size": 70}),
    )


class NamesField(forms.CharField):
    """A list, typed with one name on each line."""

    widget = forms.Textarea({"rows": 3})

    def __init__(self, most: int, help_text: str) -> None:
        super().__init__(required=False, help_text=help_text)
        self._most = most

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(value) if isinstance(value, list) else value

    def to_python(self, value: Any) -> Any:
        lines = value if isinstance(value, list) else str(value or "").splitlines()
        names = list(dict.fromkeys(filter(None, map(str.strip, lines))))
        if len(names) > self._most or not all(n.isprintable() and len(n) <= limits.NAME_LENGTH for n in names):
            message = f"Enter up to {self._most:,} names of up to {limits.NAME_LENGTH} characters, one on each line."
            raise forms.ValidationError(message)
        return names

    def has_changed(self, initial: Any, data: Any) -> bool:
        return not self.disabled and self.to_python(initial) != self.to_python(data)


class ModelsField(NamesField):
    """An empty box gives None, which is every model. The operation that saves it checks the names."""

    NOTHING = "(none)"

    def __init__(self) -> None:
        rule = f"The models that it may call, one on each line. Empty means all, and {self.NOTHING} means none."
        super().__init__(limits.LISTED_MODELS, rule)

    def prepare_value(self, value: Any) -> Any:
        return self.NOTHING if value == [] else super().prepare_value(value)

    def to_python(self, value: Any) -> Any:
        names = super().to_python(self.prepare_value(value))
        return [name for name in names if name != self.NOTHING] if names else None


class MetadataField(forms.JSONField):
    def __init__(self) -> None:
        super().__init__(required=False, widget=forms.Textarea({"rows": 2}), help_text="A JSON object, if any.")

    def prepare_value(self, value: Any) -> Any:
        return "" if value is None else super().prepare_value(value)


def add_error(form: forms.BaseForm, error: ApiError) -> None:
    form.add_error(error.param if error.param in form.fields else None, in_words(error, form))


def is_first_submission(http: HttpRequest) -> bool:
    """False if this very form was sent before. Call it in the transaction that does what the form asks.

    Each page that is shown has a CSRF token of its own, so only a reload or a second click sends the same data.
    """
    digest = hashlib.sha256(f"{http.path} {http.POST.urlencode()} {http.FILES.get('file')}".encode()).hexdigest()
    details = {"fingerprint": digest, "requests": [], "used_at": timezone.now()}
    return IdempotencyKey.objects.get_or_create(details, user=caller_of(http).user, key=f"console-{digest}")[1]
