from django.contrib.auth.models import User
from django.utils import timezone

from requests_app.api.control import exports, serializers
from requests_app.auth.callers import Caller
from requests_app.models import Body, Request


def test_an_export_goes_on_when_a_whole_page_is_deleted_between_its_two_reads(db, monkeypatch):
    user, now = User.objects.create(username="ana"), timezone.now()
    ended = {"user": user, "status": "rejected", "error": {}, "created_at": now, "finished_at": now}
    for name in "oldest", "deleted", "newest":
        Body.objects.create(request=Request.objects.create(public_id=name, **ended))
    read_records = serializers.records

    def delete_and_read(page, caller):
        page.filter(public_id="deleted").delete()
        return read_records(page, caller)

    monkeypatch.setattr(exports, "RECORDS_AT_ONCE", 1)
    monkeypatch.setattr(serializers, "records", delete_and_read)
    pages = exports._read_pages(Request.objects.all(), Caller(user), with_texts=True)
    assert [[record["id"] for record in page] for page in pages] == [["newest"], [], ["oldest"]]
