"""The page that erases a person. It says what there is to erase before it asks for confirmation."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path

from requests_app.admin import questions
from requests_app.admin.forms import NoteForm
from requests_app.admin.pages import ReadOnlyAdmin, caller_of, go_back, granted_by, in_words, render
from requests_app.admin.questions import Touched
from requests_app.core import limits
from requests_app.core.errors import ApiError
from requests_app.models import ErasureUnderWay
from requests_app.operations.erasure.run import Erasure, describe, list_changes
from requests_app.operations.erasure.subjects import Subject

KINDS = [("end_user", "An end user"), ("user", "A user, with their account"), ("req_ids", "Requests, by their ids")]

# Housekeeping changes the other kinds by itself, so they cannot show that the person has been active.
OWN_KINDS = ("requests", "later_responses", "files", "edited_files", "conversations", "batches", "keys", "webhooks")


class EraseForm(NoteForm):
    field_order = ["meanwhile"]

    meanwhile = forms.BooleanField(required=False, label="Also erase what they send until I press", label_suffix="")


class SubjectForm(forms.Form):
    kind = forms.ChoiceField(choices=KINDS, label="What")
    name = forms.CharField(label="Name or ids", help_text="Put spaces or commas between ids.")
    sent_by = forms.CharField(
        required=False, max_length=150, help_text="For an end user: only the one whom this account has sent."
    )

    def subject(self) -> Subject:
        kind, name = self.cleaned_data["kind"], self.cleaned_data["name"]
        ids = name.replace(",", " ").split()
        if len(ids) > limits.ABORT_NAMES if kind == "req_ids" else len(name) > limits.NAME_LENGTH:
            raise ApiError("invalid_value", "That is too long.")
        named: Any = ids if kind == "req_ids" else name
        return Subject(**{kind: named}, sent_by=self.cleaned_data["sent_by"] or None)


@admin.register(ErasureUnderWay)
class ErasureAdmin(ReadOnlyAdmin):
    """The name is sent only in the bodies of forms, since a URL would leave it in histories and in proxies' logs."""

    list_title = "Erasure"
    has_view_permission = granted_by("erase")

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)
        return [path("", view, name="requests_app_erasureunderway_changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        caller_of(request).require("erase")
        form = SubjectForm(request.POST if request.method == "POST" else None)
        try:
            if form.is_valid():
                return self._confirm(request, form)
        except ApiError as error:
            form.add_error("name", in_words(error))
        lead = "This removes a person's texts and name for good, and keeps counts and costs. You will be asked first."
        page: dict[str, Any] = {"title": "Erase a person", "lead": lead, "verb": "See what there is"}
        return render(request, "form", 400 if form.errors else 200, form=form, **page)

    def _confirm(self, request: HttpRequest, chosen: SubjectForm) -> HttpResponse:
        subject, shown = chosen.subject(), questions.agreed(request)
        form = (NoteForm if subject.req_ids else EraseForm)(request.POST if shown else None)
        given = form.cleaned_data if form.is_valid() else {}
        erasure = Erasure(subject, caller_of(request).as_actor(given.get("note", "")))
        found = erasure.count()
        # A name may pass to another account, and another application may begin to use an end user's name.
        whom: list[Any] = [*chosen.cleaned_data.values(), erasure.account and erasure.account.pk, found.get("sent_by")]
        what = [
            Touched(kind, [each["count"], *each["ids"]]) for kind, each in found["changes"].items() if kind in OWN_KINDS
        ]
        now = {"whom": questions.digest([Touched("", whom)]), "what": questions.digest(what)}
        if given and shown["whom"] == now["whom"] and (given.get("meanwhile") or shown == now):
            messages.success(request, describe(erasure.run()))
            return go_back(request, request.path)
        if unknown := found.get("not_found"):
            raise ApiError("not_found", f"No request has the id {', '.join(unknown[:20])}.")
        return questions.ask(
            request,
            [Touched("What changes", list_changes(found))],
            now,
            title=f"Erase {chosen.cleaned_data['name'][:80]}",
            lead=f"{describe(found)} It cannot be undone.",
            form=form,
            verb="Erase",
            carried=[*chosen.cleaned_data.items(), *questions.selection(request)],
            back=request.path,
        )
