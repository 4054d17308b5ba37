"""Replies of any size are right, and what they hold for a client that does not read is bounded."""

import asyncio
import csv
import io
import json

import pytest
from django.http import QueryDict
from django.utils import timezone

from requests_app.admin import record_page
from requests_app.api import replies
from requests_app.api.control import exports, stored_records
from requests_app.api.control.filters import ExportFilters
from requests_app.api.openai import shapes
from requests_app.api.openai.responses.items import KEPT_LOGPROBS, OutputItems
from requests_app.api.openai.stored_choices import GATHERED_WEIGHT
from requests_app.core import reply_memory
from requests_app.core.errors import ApiError
from requests_app.core.reply_memory import Meter
from requests_app.lifecycle import outputs, settling, transitions
from requests_app.lifecycle.changes import AbortCause
from requests_app.models import Request
from requests_app.models.fields import JsonTextField, compact_json
from requests_app.operations import retention
from tests.harness.site import ENDLESS, events, post_events, text_of, unique

LARGE_INPUT = {"prompt": 'é😀";=\\' * 20_000, "unknown": [[]] * 50_000}
LOGPROB = ["a", -0.5, [["b", -1.0]] * 20]


def export(world, build, *options):
    chosen = ExportFilters.read(QueryDict(), Request.objects.all())
    matches = exports.Matches(chosen.parts(world.caller.reach("view_request")), chosen.qs, world.caller)
    return build(*options, matches, True, Meter())


def test_a_large_record_is_exported_exactly_and_its_input_is_never_parsed(world, monkeypatch):
    world.admit(input={"prompt": "older"})
    world.claim()
    claim = world.start(input=LARGE_INPUT, n=2)
    echo = {"logprobs": [LOGPROB] * 600, "token_ids": [1], "reasoning": "hm"}
    world.append(claim, ["=a", "b"], marks=[echo, {"logprobs": [LOGPROB], "call_text": "{"}], held="st")
    world.admit(input={"prompt": "newer"})
    transitions.abort(Request.objects.all(), AbortCause("timeout"))
    [(_, output), _] = outputs.read_choices(Request.objects.get(pk=claim.request.pk))
    monkeypatch.setattr(stored_records, "SLICE", 100_001)
    monkeypatch.setattr(JsonTextField, "to_python", lambda self, text: text and pytest.fail("it was parsed"))

    lines = "".join(export(world, exports._jsonl)).splitlines()
    newer, large, older = map(json.loads, lines)
    assert [newer["input"], large["input"], older["input"]] == [{"prompt": "newer"}, LARGE_INPUT, {"prompt": "older"}]
    first = {"index": 0, "text": "=abst", "completion_tokens": 2} | shapes.extras(output, large["id"], 0)
    versions = [{"version": "default", "start": 0, "end": 2}]
    assert (
        compact_json(first | {"cut_tool_call": "{", "finish_reason": "abort", "weight_versions": versions}) in lines[1]
    )

    limit = csv.field_size_limit(2**30)
    _, row, _ = csv.DictReader(io.StringIO("".join(export(world, exports._csv, []))))
    csv.field_size_limit(limit)
    assert row["input"] == json.dumps(LARGE_INPUT, ensure_ascii=False).replace(";=", ";'=")
    assert row["output"] == '["=abst", ""]'


def test_an_export_skips_records_deleted_ahead_of_it_and_breaks_if_one_is_blanked_half_sent(world, monkeypatch):
    monkeypatch.setattr(stored_records, "RECORDS_AT_ONCE", 1)
    large, deleted, newest = (world.admit(input=body) for body in (LARGE_INPUT, {}, {}))
    transitions.abort(Request.objects.all(), AbortCause("timeout"))
    parts = export(world, exports._jsonl)
    assert newest.public_id in next(parts)
    deleted.delete()
    assert large.public_id in next(parts) + next(parts) + next(parts)
    settling.settle(100)
    retention.blank_batch(timezone.now())
    with pytest.raises(ApiError, match="no longer kept"):
        list(parts)


def test_the_admin_shows_only_the_start_of_a_huge_record_and_says_so(world):
    claim = world.start(input=LARGE_INPUT)
    assert not (page := record_page.describe(claim.request, world.caller))["texts"].is_cut
    assert json.loads(page["raw"]) == LARGE_INPUT
    texts = record_page.read_texts(claim.request, world.caller, most_bytes=1000)
    assert (texts.is_cut, len(texts.stored)) == (True, 1000)
    texts = record_page.read_texts(world.admit(n=4096), world.caller)
    assert (texts.is_cut, len(texts.choices)) == (True, record_page.SHOWN_CHOICES)


def test_clients_that_do_not_read_hold_only_their_users_budget_and_give_it_back_as_they_leave(monkeypatch):
    monkeypatch.setattr(reply_memory, "USER_BYTES", 3 * replies.SOCKET_BYTES)
    started = []

    async def stall(name):
        def build(meter):
            started.append(name)
            while True:
                yield "x" * 1000

        async for block in replies.stream(1, build):
            if block:
                await asyncio.Event().wait()

    async def read(user):
        return b"".join([block async for block in replies.stream(user, lambda meter: ["y" * 10**6] * 2)])

    async def flood():
        stalled = [asyncio.create_task(stall(name)) for name in range(30)]
        own = asyncio.create_task(read(1))
        assert len(await read(2)) == 2 * 10**6
        assert (started, own.done()) == ([0, 1, 2], False)
        for task in stalled:
            task.cancel()
        assert len(await own) == 2 * 10**6

    asyncio.run(flood())


@pytest.mark.both_databases
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Hi " * 300, "echo": True, "logprobs": 20, "max_tokens": 3}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20},
        ),
    ],
)
@pytest.mark.slow
def test_a_reply_that_is_too_large_to_gather_equals_the_stream(ana, path, body):
    body = {"n": 2, "max_tokens": GATHERED_WEIGHT // 40, "seed": 1, "ignore_eos": True} | body
    reply, chunks = ana.post(path, json=body), post_events(ana, path, body)
    assert "Content-Length" not in reply.headers
    for index, choice in enumerate(reply.json()["choices"]):
        parts = [
            c["logprobs"] for each in chunks[:-1] for c in each["choices"] if c["index"] == index and c["logprobs"]
        ]
        assert choice["logprobs"] == {k: v and [x for part in parts for x in part[k]] for k, v in parts[0].items()}
        assert (choice.get("message", {}).get("content") or choice["text"]) == text_of(chunks, index)
    assert (index, reply.json()["usage"]["completion_tokens"]) == (1, 2 * body["max_tokens"])


@pytest.mark.both_databases
def test_large_lists_reports_and_abort_replies_are_whole(site):
    client, names = site.operator.new_key(unique()), [f"{number:03}" + "😀" * 250 for number in range(150)]
    made = client.post("/api/requests/", json=[{"prompt": "Hi", "n": 27, "user": name} | ENDLESS for name in names])
    ids = [record["id"] for record in made.json()["results"]]
    for dry_run in True, False:
        reply = client.post("/v1/abort_requests", json={"stop_all": True, "dry_run": dry_run})
        stopped = [each["request_id"] for each in reply.json()["result"]["aborted"]]
        assert stopped == [f"{each}_{index}" for each in ids for index in range(27)]
    page, usage = client.get("/api/requests/?page_size=1000"), client.get("/api/usage/?group_by=end_user")
    assert [row["id"] for row in page.json()["results"]] == ids[::-1]
    assert [row["end_user"] for row in usage.json()["results"]] == names
    assert not any("Content-Length" in each.headers for each in (made, reply, page, usage))
    assert "Content-Length" in client.get(f"/api/requests/{ids[0]}/").headers


def test_only_a_csv_for_excel_starts_with_a_byte_order_mark_and_only_jsonl_has_the_weights(ana):
    query = {"label": f"Zoë {unique()}"}
    ana.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1, "request_id": query["label"]})
    plain, excel = (ana.get("/api/requests/export.csv", params=query | {"excel": x}).content for x in ("false", "true"))
    assert (excel, plain[:3], b"weights" in plain) == (b"\xef\xbb\xbf" + plain, b"id,", False)
    assert ana.get("/api/requests/export.jsonl", params=query).json()["weights"] == ana.site.engine()["weights"]
    assert ana.get("/api/requests/export.jsonl?excel=true").json()["error"]["param"] == "excel"


@pytest.mark.both_databases
@pytest.mark.slow
def test_a_response_with_more_logprobs_than_are_kept_has_them_all_by_every_route(ana):
    count = KEPT_LOGPROBS // 20
    body = {"input": "Hi", "top_logprobs": 20, "max_output_tokens": count, "temperature": 0, "ignore_eos": True}
    sent = post_events(ana, "/v1/responses", body)
    logprobs = [each for event in sent if event["type"] == "response.output_text.delta" for each in event["logprobs"]]
    text_done, part_done, item_done, last = sent[-4:]
    path = f"/v1/responses/{last['response']['id']}"
    wholes = last["response"], ana.get(path).json(), ana.post("/v1/responses", json=body).json()
    parts = [text_done, part_done["part"], item_done["item"]["content"][0]]
    parts += [whole["output"][0]["content"][0] for whole in wholes]
    assert (len(logprobs), [part["logprobs"] == logprobs for part in parts]) == (count, [True] * 6)
    with ana.stream("GET", path, params={"stream": "true", "starting_after": last["sequence_number"] - 1}) as resumed:
        assert list(events(resumed)) == [last]


def test_a_response_holds_a_bounded_number_of_logprobs():
    items = OutputItems("resp_1")
    for _ in range(KEPT_LOGPROBS // 20):
        list(items.add(("a", {"logprobs": [LOGPROB]})))
    assert len(json.dumps(items.so_far())) < 1000
