import pytest

from tests.harness.site import ENDLESS, HELLO, unique, until

CALLS = {
    "one prompt": ("/v1/completions", {"prompt": "Once"}),
    "several prompts": ("/v1/completions", {"prompt": ["Once", "Twice", "Thrice"]}),
    "chat": ("/v1/chat/completions", {"messages": HELLO, "n": 2}),
    "completion stream": ("/v1/completions", {"prompt": "Once", "stream": True}),
    "chat stream": ("/v1/chat/completions", {"messages": HELLO, "stream": True}),
}


def assert_disconnected(site, record):
    assert (record["status"], record["abort_reason"], record["abort_via"]) == ("aborted", "disconnect", "system")
    assert {choice["finish_reason"] for choice in record["choices"]} == {"abort"}
    assert record["completion_tokens"] == sum(choice["completion_tokens"] for choice in record["choices"])
    until(lambda: f"400 Client disconnected: aborted {record['id']}" in site.log)
    assert site.log.count(record["id"] + "\n") == 1


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("company", ["alone", "beside a stream"])
def test_a_client_that_leaves_aborts_its_request_and_frees_the_engine(site, ana, call, company):
    (route, body), label, neighbour = CALLS[call], unique(), unique()
    others = int(company != "alone")
    streaming = {"prompt": "Hi", "stream": True, "request_id": neighbour}
    connections = [site.ben.send_raw("/v1/completions", streaming | ENDLESS) for _ in range(others)]

    with ana.send_raw(route, body | ENDLESS | {"request_id": label}):
        request_id = ana.generating(label)
        until(lambda: site.engine()["sequences"] == others + len(ana.record(request_id)["choices"]))
    record = ana.ended(request_id)
    assert_disconnected(site, record)
    assert record["completion_tokens"] > 0
    until(lambda: site.engine()["sequences"] == others)

    for connection in connections:
        assert site.ben.rows(label=neighbour)[0]["status"] == "running"
        connection.close()
    site.wait_until_idle()
    assert ana.record(request_id) == record


@pytest.mark.parametrize("call", ["one prompt", "chat stream"])
@pytest.mark.both_databases
def test_a_client_that_leaves_while_queued_is_never_prefilled(site, ana, fill_engine, call):
    (route, body), label = CALLS[call], unique()
    blocker = fill_engine()
    with ana.send_raw(route, body | {"request_id": label}):
        [row] = until(lambda: ana.rows(label=label))
    assert_disconnected(site, ana.ended(row["id"]))
    site.ben.abort(blocker)
    site.wait_until_idle()
    record = ana.record(row["id"])
    assert (record["started_at"], record["completion_tokens"], record["attempts"]) == (None, 0, 0)


@pytest.mark.both_databases
def test_closing_a_websocket_aborts_only_the_foreground_requests_that_it_started(site, ana):
    attached = ana.start_endless()
    with ana.websocket() as socket:
        foreground = socket.generate(prompt="Once", **ENDLESS)
        background = socket.generate(prompt="Once", background=True, **ENDLESS)
        socket.send("attach", id=attached)
        for request_id in (foreground, background, attached):
            socket.expect("delta", id=request_id)
    record = ana.ended(foreground)
    assert_disconnected(site, record)
    assert record["choices"][0]["text"].startswith(socket.text(foreground))
    until(lambda: site.engine()["sequences"] == 2)
    assert ana.record(background)["status"] == ana.record(attached)["status"] == "running"


def test_a_background_request_and_an_abort_count_even_if_their_client_leaves_at_once(site):
    ana = site.ana
    for _ in range(10):
        label = unique()
        ana.send_raw("/api/requests/", {"prompt": "Once", "request_id": label} | ENDLESS).close()
        request_id = ana.generating(label)
        ana.send_raw("/v1/abort_requests", {"req_ids": [request_id]}).close()
        assert ana.ended(request_id)["abort_reason"] == "requested"


@pytest.mark.slow
def test_hundreds_of_clients_that_leave_at_any_moment_leave_nothing_behind(site):
    ana, web, label = site.ana, site.child("web"), unique()

    def leave(number):
        route, body = list(CALLS.values())[number % len(CALLS)]
        body = body | ENDLESS | {"request_id": label}
        if number % 7 == 0:
            with ana.websocket() as socket:
                socket.send("generate", **body)
            return
        with ana.send_raw(route, body) as connection:
            if number % 3 == 0 and body.get("stream"):
                connection.recv(1)
            elif number % 3 == 1:
                ana.get("/health/live")  # This takes about as long as admission does.

    threads, files = web.num_threads(), web.num_fds()
    for number in range(300):
        leave(number)
    until(lambda: web.num_threads() <= threads + 8)  # The bounded thread pools may have grown meanwhile.
    site.wait_until_idle()
    until(lambda: web.num_fds() <= files + 20)
    rows = [ana.ended(row["id"]) for row in ana.rows(label=label, page_size=1000)]
    assert len(rows) >= 30
    assert {(row["status"], row["abort_reason"]) for row in rows} == {("aborted", "disconnect")}
