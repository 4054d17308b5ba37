"""The routes of conversations and their items."""

from collections.abc import Iterator
from typing import Annotated, Any

from django.http import HttpResponseBase
from pydantic import Field, PlainValidator
from rest_framework.response import Response

from requests_app.api import replies
from requests_app.api.base import ApiView
from requests_app.api.openai.responses import stored_logprobs
from requests_app.api.openai.responses.history import History, find_conversation, turn_of
from requests_app.api.openai.responses.input import LOGPROBS, checked_items
from requests_app.api.openai.responses.items import Item
from requests_app.api.protocol import Json
from requests_app.api.schemas import BOOLEAN, INTEGER, OBJECT, TEXT, array, literal, nullable, obj, operation
from requests_app.api.validation import Body
from requests_app.core import database, json_text
from requests_app.core.errors import invalid, quoted
from requests_app.core.reply_memory import Meter
from requests_app.core.writer import writer
from requests_app.models import Conversation
from requests_app.operations import conversations

# These are OpenAI's limits.
ITEMS_PER_CALL = 20
PAGE, LARGEST_PAGE = 20, 100
METADATA_KEYS, KEY_LENGTH, VALUE_LENGTH = 16, 64, 512

PAGE_BYTES = 2**23  # A page ends early once this much has been read for it.

_CONVERSATION = obj(id=TEXT, object=literal("conversation"), created_at=INTEGER, metadata=OBJECT)
_DELETED = obj(id=TEXT, object=literal("conversation.deleted"), deleted=BOOLEAN)
_ITEM = obj(id=TEXT, type=TEXT, status=TEXT)
_LIST = obj(
    object=literal("list"), data=array(_ITEM), first_id=nullable(TEXT), last_id=nullable(TEXT), has_more=BOOLEAN
)
_TOPIC = {"metadata": {"topic": "travel"}}
_INCLUDE = {"include[]": array(TEXT)}
_PAGING = {
    "after": TEXT,
    "limit": INTEGER | {"minimum": 1, "maximum": LARGEST_PAGE},
    "order": TEXT | {"enum": ["asc", "desc"]},
}


def _read_metadata(sent: Any) -> dict[str, str]:
    if not isinstance(sent, dict) or len(sent) > METADATA_KEYS:
        raise ValueError(f"must be an object with at most {METADATA_KEYS} keys, not {quoted(sent)}")
    for key, value in sent.items():
        if len(key) > KEY_LENGTH:
            raise ValueError(f"may have keys of at most {KEY_LENGTH} characters, not {quoted(key)}")
        if not isinstance(value, str) or len(value) > VALUE_LENGTH:
            raise ValueError(f"must have strings of at most {VALUE_LENGTH} characters as values, not {quoted(value)}")
    return sent


Metadata = Annotated[Any, PlainValidator(_read_metadata, dict[str, str])]


class ConversationBody(Body):
    items: list[Any] = Field([], max_length=ITEMS_PER_CALL)
    metadata: Metadata = {}


class ConversationChangeBody(Body):
    refuses_unknown_fields = True

    metadata: Metadata = {}


class ConversationItemsBody(Body):
    items: list[Any] = Field(max_length=ITEMS_PER_CALL)


class ConversationsView(ApiView):
    @operation("create_conversation", "Create a conversation", _CONVERSATION, ConversationBody, _TOPIC)
    def post(self, request: Any) -> Response:
        body = ConversationBody.read(self.read_body(empty={}))
        added, sources = checked_items(body.items, self.caller)
        write = writer.submit(conversations.create, self.caller, body.metadata, as_stored(added), sources)
        return Response(_described(write.result()))


class ConversationView(ApiView):
    @operation("read_conversation", "Read a conversation", _CONVERSATION)
    def get(self, request: Any, public_id: str) -> Response:
        return Response(_described(find_conversation(self.caller, public_id)))

    @operation(
        "change_conversation", "Replace a conversation's metadata", _CONVERSATION, ConversationChangeBody, _TOPIC
    )
    def post(self, request: Any, public_id: str) -> Response:
        conversation, sent = find_conversation(self.caller, public_id), self.read_body()
        metadata = ConversationChangeBody.read(sent).metadata
        if "metadata" in sent:  # null removes it
            writer.submit(conversations.set_metadata, conversation, metadata).result()
        return Response(_described(conversation))

    @operation("delete_conversation", "Delete a conversation", _DELETED)
    def delete(self, request: Any, public_id: str) -> Response:
        writer.submit(conversations.delete, find_conversation(self.caller, public_id)).result()
        return Response({"id": public_id, "object": "conversation.deleted", "deleted": True})


class ItemsView(ApiView):
    @operation("list_items", "List a conversation's items", _LIST, query=_PAGING | _INCLUDE)
    def get(self, request: Any, public_id: str) -> HttpResponseBase:
        query = request.query_params
        limit, order = query.get("limit", str(PAGE)), query.get("order", "desc")
        if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= LARGEST_PAGE):
            raise invalid("limit", f"must be from 1 to {LARGEST_PAGE}, not {quoted(limit)}")
        if order not in ("asc", "desc"):
            raise invalid("order", f"must be asc or desc, not {quoted(order)}")

        def text(meter: Meter) -> Iterator[str]:
            with database.read_snapshot():
                found = _history(self, public_id, meter).items(query.get("after") or None, order == "desc")
                page, has_more = first_page(found, int(limit), meter)
            meter.count(meter.total)  # The reply holds all that was read at once.
            return stored_logprobs.fill(json_text.pieces(_listed(page, has_more)), meter)

        return replies.json_reply(self.caller.user.pk, text)

    @operation(
        "add_items",
        "Add items to a conversation",
        _LIST,
        ConversationItemsBody,
        {"items": [{"role": "user", "content": "Hello"}]},
    )
    def post(self, request: Any, public_id: str) -> HttpResponseBase:
        conversation, body = find_conversation(self.caller, public_id), ConversationItemsBody.read(self.read_body())
        added, sources = checked_items(body.items, self.caller, conversation)
        writer.submit(conversations.add_items, conversation, as_stored(added), sources).result()
        return replies.json_reply(self.caller.user.pk, lambda meter: json_text.pieces(_listed(added, False)))


class ItemView(ApiView):
    @operation("read_item", "Read an item of a conversation", _ITEM, query=_INCLUDE)
    def get(self, request: Any, public_id: str, item_id: str) -> HttpResponseBase:
        def text(meter: Meter) -> Iterator[str]:
            with database.read_snapshot():
                item = _history(self, public_id, meter).item(item_id)
            return stored_logprobs.fill(json_text.pieces(item), meter)

        return replies.json_reply(self.caller.user.pk, text)

    @operation("delete_item", "Remove an item from a conversation", _CONVERSATION)
    def delete(self, request: Any, public_id: str, item_id: str) -> Response:
        with database.read_snapshot():
            conversation = find_conversation(self.caller, public_id)
            History(conversation, Meter().count).item(item_id)
        writer.submit(conversations.remove_item, conversation, item_id, turn_of(item_id)).result()
        return Response(_described(conversation))


def first_page(found: Iterator[Item], limit: int, meter: Meter) -> tuple[list[Item], bool]:
    """Also returns whether there are more. `meter` is the one that counts what `found` reads."""
    page: list[Item] = []
    for item in found:
        if len(page) == limit or (page and meter.total > PAGE_BYTES):
            return page, True
        page.append(item)
    return page, False


def _history(view: ApiView, public_id: str, meter: Meter) -> History:
    included = [*view.request.query_params.getlist("include[]"), *view.request.query_params.getlist("include")]
    return History(find_conversation(view.caller, public_id), meter.count, LOGPROBS in included)


def as_stored(items: list[Item]) -> dict[str, str]:
    return {item["id"]: json_text.dumps(item) for item in items}


def _described(conversation: Conversation) -> Json:
    return {
        "id": conversation.public_id,
        "object": "conversation",
        "created_at": int(conversation.created_at.timestamp()),
        "metadata": conversation.metadata or {},
    }


def _listed(items: list[Item], has_more: bool) -> Json:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {"object": "list", "data": items, "first_id": first, "last_id": last, "has_more": has_more}
