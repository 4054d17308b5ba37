from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db.models import Q

from requests_app.auth.callers import Caller
from requests_app.core import database
from requests_app.core.errors import ApiError
from requests_app.models import BrowserToken, Conversation, ConversationItem
from requests_app.operations import conversations


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(conversations, "BATCH", 2)


def start(caller):
    return conversations.create(caller, {"a": "b"}, {f"msg_{number}": "{}" for number in range(3)})


def slices(step, *args):
    return list(iter(lambda: step(*args), 0))


def texts(conversation):
    conversation.refresh_from_db()
    return conversation.metadata, conversation.items.exclude(data=None).count()


def test_only_the_old_texts_of_the_chosen_conversations_are_blanked_a_slice_at_a_time(world):
    own, other = start(world.caller), start(Caller(User.objects.create(username="ben")))
    which, cutoff = Q(user=world.caller.user), database.now()
    conversations.add_items(own, {"msg_new": "{}"})
    assert not conversations.has_texts(which, cutoff - timedelta(hours=1))
    assert conversations.has_texts(which, cutoff)
    assert slices(conversations.blank_texts, which, cutoff) == [2, 1, 1]
    assert (texts(own), texts(other)) == ((None, 1), ({"a": "b"}, 3))
    assert not conversations.has_texts(which, cutoff)
    slices(conversations.blank_texts, Q(), cutoff)
    assert texts(other) == (None, 0)


def test_erasing_an_end_user_leaves_the_users_other_conversations(world):
    own, eves = start(world.caller), start(Caller(world.caller.user, token=BrowserToken(end_user="eve")))
    assert slices(conversations.erase, Q(end_user="eve")) == [2, 1, 1]
    assert (list(Conversation.objects.all()), ConversationItem.objects.count()) == ([own], 3)
    with pytest.raises(ApiError, match="no conversation"):
        conversations.add_items(eves, {"msg_late": "{}"})
