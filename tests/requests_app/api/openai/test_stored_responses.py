import pytest
from django.utils import timezone

from requests_app.api.openai.responses.builder import WARM_UP, build_stored
from requests_app.api.openai.responses.earlier import EarlierResponses
from requests_app.core.errors import ApiError
from requests_app.core.reply_memory import Meter
from requests_app.models import Batch, File, PendingLine, Request
from requests_app.operations import deleting

ID = "0123456789abcdef01234567"


def ended(world, finish_reason, public_id=f"resp_{ID}"):
    claim = world.start(public_id=public_id, endpoint="responses", conversation=[])
    world.append(claim, ["Hi"], complete=True, finish_reason=finish_reason)
    return Request.objects.get(public_id=public_id)


@pytest.mark.parametrize(
    ("finish_reason", "status"), [("stop", "completed"), ("length", "incomplete"), ("content_filter", "incomplete")]
)
def test_a_reference_gives_an_item_as_its_response_has_it(world, finish_reason, status):
    [item] = build_stored(ended(world, finish_reason), {}, Meter())["output"]
    assert item["status"] == status
    assert EarlierResponses(world.caller).item(item["id"], "input[0]") == item


def test_the_token_that_an_upstream_gives_a_warm_up_is_counted_and_not_shown(world):
    request = ended(world, "length", WARM_UP + ID)
    response = build_stored(request, {}, Meter())
    assert (response["status"], response["output"], response["usage"]["output_tokens"]) == ("completed", [], 1)
    assert EarlierResponses(world.caller).continued(request.public_id, "previous_response_id").items == []


def test_a_line_of_a_batch_is_not_deleted_before_its_result_is_stored(world):
    request, now = ended(world, "stop"), timezone.now()
    owned = {"user": world.caller.user, "created_at": now}
    batch = Batch.objects.create(input_file=File.objects.create(**owned), expires_at=now, **owned)
    line = PendingLine.objects.create(request=request, batch=batch, position=0)
    with pytest.raises(ApiError, match="line of a batch"):
        deleting.delete_response(request, world.caller)
    assert Request.objects.get().blanked_at is None
    line.delete()
    deleting.delete_response(request, world.caller)
    assert Request.objects.get().blanked_at
