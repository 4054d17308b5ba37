"""Traces, as a collector receives them."""

from itertools import pairwise

import pytest

from requests_app.core.errors import ApiError
from requests_app.lifecycle import transitions
from requests_app.models import Request
from requests_app.reporting import spans, tracing
from tests.harness import collector as collectors
from tests.harness.site import FAKE_MODEL, Site, open_socket, unique, until

PARENT = "b7ad6b7169203331"
VALID = f"00-0af7651916cd43dd8448eb211c80319c-{PARENT}-01"


def traced(trace, flags="01"):
    return {"traceparent": f"00-{trace}-{PARENT}-{flags}"}


def complete(client, headers=None):
    return client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2}, headers=headers).json()["id"]


def is_settled(site):
    return not site.query("SELECT 1 FROM requests_app_request WHERE NOT settled")


@pytest.fixture(scope="module")
def traced_site(tmp_path_factory):
    with collectors.over_http() as collector:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=seven",
            "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=tests",
            "OTEL_BSP_SCHEDULE_DELAY": "20",
        }
        with Site(tmp_path_factory.mktemp("traced"), **variables) as site:
            site.serve_fake().collector = collector
            yield site


def test_each_kind_of_request_is_one_trace_with_no_text_or_name(traced_site):
    site, collector, private = traced_site, traced_site.collector, "Wilhelmina"
    client, trace, socket_trace, unsampled = site.operator.new_key(private, name=private), unique(), unique(), unique()
    complete(client, traced(unsampled, "00"))
    body = {"messages": [{"role": "user", "content": private}], "user": private, "stop": [private], "ignore_eos": True}
    headers = traced(trace) | {"X-Request-Id": private, "X-Session-Id": private}
    chat = client.post(
        "/v1/chat/completions", json=body | {"max_tokens": 4, "temperature": 0.5}, headers=headers
    ).json()
    refused = client.post("/v1/completions", json={"model": private, "prompt": private}, headers=traced(trace))
    with open_socket(site.url, additional_headers={"X-Api-Key": client.key} | traced(socket_trace)) as socket:
        streamed = socket.generate(prompt=private, max_tokens=-1, ignore_eos=True)
        socket.expect("delta", id=streamed)
        client.abort(streamed, note=private)
    malformed = complete(client, {"traceparent": "00-wrong"})

    root, phases = collector.trace_of(chat["id"])
    assert (root.name, root.trace, root.parent, root.is_error) == (f"chat {FAKE_MODEL}", trace, PARENT, False)
    assert [span.name for span in phases] == ["queue", "prefill", "decode"]
    assert [root.start, *(span.end for span in phases)] == [*(span.start for span in phases), root.end]
    assert root.attributes.items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.request.model", FAKE_MODEL),
        ("gen_ai.request.max_tokens", 4),
        ("gen_ai.request.temperature", 0.5),
        ("gen_ai.usage.input_tokens", chat["usage"]["prompt_tokens"]),
        ("gen_ai.usage.output_tokens", 4),
    }
    assert root.attributes["gen_ai.response.finish_reasons"] == ["length"]
    assert (root.resource["service.name"], root.resource["deployment.environment.name"]) == ("reins", "tests")
    assert collector.headers[0]["x-tenant"] == "seven"

    root, phases = collector.trace_of(refused.headers["X-Request-Id"])
    assert (root.trace, root.is_error, root.attributes["error.type"], phases) == (trace, True, "model_not_found", [])
    root, _ = collector.trace_of(streamed)
    assert (root.trace, root.is_error, root.attributes["reins.abort_reason"]) == (socket_trace, True, "requested")
    assert root.attributes["gen_ai.usage.output_tokens"] == client.record(streamed)["completion_tokens"]
    assert collector.trace_of(malformed)[0].parent == ""
    assert unsampled not in {span.trace for span in collector.spans()}
    assert not any(private.encode() in batch.SerializeToString() for batch in collector.batches)


@pytest.mark.slow
def test_a_trace_goes_on_after_its_engine_is_killed(traced_site):
    site = traced_site
    request = site.operator.start_endless()
    site.child("engine").kill()
    site.operator.grows(request, attempts=2)
    site.operator.abort(request)
    _, phases = site.collector.trace_of(request)
    expected = [("queue", False), ("prefill", False), ("decode", True), ("recovery", False), ("decode", False)]
    assert [(span.name, span.is_error) for span in phases] == expected
    assert f'reins_engines_lost_total{{model="{FAKE_MODEL}"}} 1.0' in site.operator.get("/metrics").text


@pytest.mark.slow
def test_a_collector_that_hangs_delays_neither_requests_nor_settling_nor_a_stop(own_site):
    with collectors.over_http() as collector:
        collector.is_answering.clear()
        own_site.environment |= {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_EXPORTER_OTLP_TIMEOUT": "100000"}
        site = own_site.serve_fake()
        complete(site.operator)
        until(lambda: collector.batches)
        assert site.operator.abort(site.operator.start_endless())["aborted"]
        until(lambda: is_settled(site))
        assert len(collector.batches) == 1  # the first export has not returned
        web = site.another_web(OTEL_BSP_SCHEDULE_DELAY="20")
        complete(web)
        until(lambda: len(collector.batches) == 2)
        web.process.terminate()
        assert web.process.wait() == 0  # One that outlasts its drain is killed by a signal.


@pytest.mark.slow
def test_grpc_works_and_a_stopping_process_sends_what_it_has(own_site):
    with collectors.over_grpc() as collector:
        own_site.environment |= {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            "OTEL_BSP_SCHEDULE_DELAY": "100000000",
            "OTEL_SERVICE_NAME": "llm",
        }
        site = own_site.serve_fake()
        request = complete(site.operator)
        until(lambda: is_settled(site))
        assert collector.batches == []
        site.process.terminate()
        assert collector.trace_of(request)[0].resource["service.name"] == "llm"


def test_phases_follow_the_attempts(world, sent_notices):
    request, running = world.admit(), Request.objects.live()
    world.claim()
    transitions.lose(running, "was killed")
    world.append(world.claim()[0], ["a"])
    transitions.requeue(running)
    world.claim()
    transitions.fail(running, ApiError("engine_error", "It failed: a user's words"))
    [(_, root, phases)] = spans.read([request.pk])
    assert [(span.name, span.attributes.get("reins.attempt"), "error.type" in span.attributes) for span in phases] == [
        ("queue", None, False),
        ("prefill", 1, True),
        ("recovery", None, False),
        ("prefill", 2, False),
        ("decode", 2, False),
        ("recovery", None, False),
        ("decode", 3, True),
    ]
    assert all(before.end == after.start for before, after in pairwise(phases))
    assert root.attributes["error.type"] == "engine_error"
    assert "words" not in repr((root, phases))


@pytest.mark.parametrize(
    ("header", "stored"),
    [
        (VALID, VALID),
        (f"01{VALID[2:]}-more", VALID),
        (f"{VALID}-more", None),
        (f"ff{VALID[2:]}", None),
        (VALID.upper(), None),
        (f"00-{'0' * 32}-{PARENT}-01", None),
        (VALID.replace(PARENT, "0" * 16), None),
    ],
)
def test_only_a_valid_traceparent_is_stored_and_only_while_tracing_is_on(settings, header, stored):
    assert tracing.parent_in(header) is None
    settings.TRACING_PROTOCOL = "grpc"
    assert tracing.parent_in(header) == stored
