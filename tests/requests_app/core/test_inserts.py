from datetime import timedelta

from django.forms import model_to_dict
from django.utils import timezone

from requests_app.core import inserts
from requests_app.models import Request


def test_each_row_is_stored_whole_under_the_id_that_its_object_gets(world, monkeypatch):
    monkeypatch.setattr(inserts, "ROWS", 3)
    now = timezone.now()
    common = {"user": world.caller.user, "revision": world.revision, "status": "queued", "choice_count": 1}
    made = inserts.insert_all(
        Request(
            **common,
            public_id=f"id\0{9 - number}",
            label=None if number % 2 else "100%s",
            background=number == 4,
            created_at=now,
            deadline=now + timedelta(number) if number in (1, 2) else None,
        )
        for number in range(7)
    )
    assert list(map(model_to_dict, Request.objects.order_by("pk"))) == list(map(model_to_dict, made))
