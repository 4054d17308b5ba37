"""The viewer's own conversations. As in the API, not even an operator can open someone else's."""

import json
from collections.abc import Iterator
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.text import Truncator

from requests_app.admin import questions, turns
from requests_app.admin.actions import ActionsAdmin, row_action
from requests_app.admin.edits import EditForm, merged
from requests_app.admin.formats import format_second
from requests_app.admin.forms import MetadataField, is_first_submission
from requests_app.admin.pages import caller_of, column, go_back, granted_to_all, render, url
from requests_app.admin.questions import Touched
from requests_app.api.openai.conversations import views
from requests_app.api.openai.responses.history import History, turn_of
from requests_app.api.openai.responses.input import checked_items
from requests_app.auth.callers import Actor, Caller
from requests_app.core import database
from requests_app.core.reply_memory import Meter
from requests_app.core.writer import writer
from requests_app.models import Conversation
from requests_app.models.fields import printable
from requests_app.operations import conversations

ROLES = ("user", "assistant", "developer", "system")
QUOTED_CHARACTERS = 200


def _is_own(caller: Caller, conversation: Conversation) -> bool:
    return conversation.user_id == caller.user.pk


def _as_text(metadata: dict[str, str] | None) -> str | None:
    return printable(", ".join(f"{name}: {value}" for name, value in (metadata or {}).items()))


def _form(http: HttpRequest, fields: dict[str, Any], **initial: Any) -> EditForm:
    form = EditForm(http, fields, initial)
    form.fields["note"].widget = forms.HiddenInput()  # A change of one's own conversation leaves no audit entry.
    return form


@admin.register(Conversation)
class ConversationAdmin(ActionsAdmin):
    list_title = "Your conversations"
    list_display = ["public_id", "about", "created", "links"]
    list_per_page = 50
    search_fields = ["public_id"]
    empty_text = "You have no conversation. One keeps the items that the Responses API sends with each turn."
    has_view_permission = has_add_permission = granted_to_all

    created = column("created_at", "created", format_second)
    about = column("metadata", "metadata", _as_text)

    def get_queryset(self, request: HttpRequest) -> Any:
        return Conversation.objects.filter(caller_of(request).scope()).order_by("-id")

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        caller, form = caller_of(request), _form(request, {"metadata": MetadataField()})

        def create(actor: Actor) -> tuple[Conversation | None, list[Touched]]:
            metadata = views.ConversationBody.read({"metadata": form.cleaned_data["metadata"]}).metadata
            return conversations.create(caller, metadata, {}) if is_first_submission(request) else None, []

        if form.is_valid() and (made := form.attempt(create)):
            return redirect(url("conversation_change", made.pk))
        if form.is_saved:
            return self.done(request, None)
        lead = "It belongs to no team, so only your keys that have no team can use it."
        return form.page(title="Create a conversation", lead=lead, verb="Create", back=self.list_url(request))

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        conversation, meter = self.find(request, object_id), Meter()
        with database.read_snapshot():
            found = History(conversation, meter.count).items(request.GET.get("after") or None, newest_first=True)
            items, has_more = views.first_page(found, views.PAGE, meter)
        self.prepare_rows(request, [conversation])
        return render(
            request,
            "conversation",
            title=conversation.public_id,
            conversation=conversation,
            about=_as_text(conversation.metadata),
            buttons=self.links(conversation),
            items=list(zip((item["id"] for item in items[::-1]), turns.of_input({"input": items[::-1]}), strict=True)),
            earlier=has_more and items[-1]["id"],
        )

    history_view = change_view

    @row_action("Add a message", _is_own)
    def append_row(self, request: HttpRequest, conversation: Conversation) -> HttpResponse:
        role = forms.ChoiceField(choices=[(each, each) for each in ROLES])
        form = _form(request, {"role": role, "content": forms.CharField(widget=forms.Textarea({"rows": 5}))})
        back = url("conversation_change", conversation.pk)
        if form.is_valid():
            given = form.cleaned_data
            message = {"role": given["role"], "content": given["content"].replace("\r\n", "\n")}
            items = views.as_stored(checked_items([message], caller_of(request), conversation)[0])

            def add(actor: Actor) -> tuple[None, list[Touched]]:
                if is_first_submission(request):
                    conversations.add_items(conversation, items)
                return None, []

            form.attempt(add)
        if form.is_saved:
            return redirect(back)
        return form.page(title="Add a message", lead=f"It goes at the end of {conversation}.", verb="Add", back=back)

    @row_action("Edit metadata", _is_own)
    def describe_row(self, request: HttpRequest, conversation: Conversation) -> HttpResponse:
        form = _form(request, {"metadata": MetadataField()}, metadata=conversation.metadata)
        back = url("conversation_change", conversation.pk)

        def change(actor: Actor) -> tuple[None, list[Touched]]:
            stored = Conversation.objects.select_for_update().filter(pk=conversation.pk).first() or conversation
            versions = stored.metadata, form.shown("metadata"), form.cleaned_data["metadata"]
            pairs = merged(*(map(json.dumps, _checked(each).items()) for each in versions))
            conversations.set_metadata(conversation, _checked(dict(map(json.loads, pairs))))
            return None, []

        if form.is_valid():
            form.attempt(change)
        if form.is_saved:
            return go_back(request, back)
        return form.page(title=f"The metadata of {conversation}", verb="Save", back=back)

    @row_action("Remove", _is_own, lambda conversation: False)  # Each item has the button, and names itself.
    def remove_row(self, request: HttpRequest, conversation: Conversation) -> HttpResponse:
        item_id, back = request.GET.get("item", ""), url("conversation_change", conversation.pk)
        with database.read_snapshot():
            [turn] = turns.of_input({"input": [History(conversation, Meter().count).item(item_id)]})
        start = Truncator(" ".join(part.text[: 2 * QUOTED_CHARACTERS] for part in turn.parts)).chars(QUOTED_CHARACTERS)
        touched = [Touched("Later responses do not see this item", [f"{turn.role}: {start}"])]
        if questions.has_agreed_to(request, touched):
            writer.submit(conversations.remove_item, conversation, item_id, turn_of(item_id)).result()
            messages.success(request, f"Removed {item_id}.")
            return go_back(request, back)
        lead = "This cannot be undone. A response that has the item keeps its own copy."
        return questions.ask(request, touched, title="Remove this item", lead=lead, verb="Remove", back=back)

    @row_action("Delete", _is_own)
    def delete_row(self, request: HttpRequest, conversation: Conversation) -> HttpResponse:
        touched, back = (
            [Touched("It goes, with the items that were added", [str(conversation)])],
            self.list_url(request),
        )
        if questions.has_agreed_to(request, touched):
            writer.submit(conversations.delete, conversation).result()
            messages.success(request, f"Deleted {conversation}.")
            return redirect(back)
        lead = "Its responses stay, and live ones go on. This cannot be undone."
        return questions.ask(request, touched, title="Delete this conversation", lead=lead, verb="Delete", back=back)

    def row_links(self, caller: Caller, conversation: Conversation) -> Iterator[tuple[str, str]]:
        if caller.can_somewhere("view_request"):
            yield "Requests", url("request_changelist", conversation=conversation.public_id)


def _checked(metadata: Any) -> dict[str, str]:
    return views.ConversationChangeBody.read({"metadata": metadata}).metadata
