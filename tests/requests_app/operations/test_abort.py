import getpass
import re

import openai
import pytest

from tests.harness.forms import send
from tests.harness.site import ENDLESS, FAKE_MODEL, HELLO, events, text_of, unique, until

LIST = "/admin/requests_app/request/"


def by_rest(client, **body):
    [entry] = client.abort(note="why", **body)["aborted"]
    return entry["output_token_count"]


def by_record(client, request_id):
    return client.post(f"/api/requests/{request_id}/abort/", json={"note": "why"}).json()["completion_tokens"]


def by_websocket(client, name, request_id):
    with client.websocket() as socket:
        socket.send("attach", id=request_id)
        socket.send("abort", id=name, note="why")
        return socket.expect("done")["usage"]["completion_tokens"]


def by_admin(site, request_id, everything):
    with site.admin() as browser:
        if everything:
            page = send(browser, browser.get(f"{LIST}abort-all/"), note="why")
        else:
            row = re.search(r'name="_selected_action" value="(\d+)"', browser.get(LIST, params={"q": request_id}).text)[
                1
            ]
            page = browser.submit(LIST, action="abort_selected", _selected_action=row, confirmed="yes", note="why")
    return int(re.search(rf"Aborted 1 request: {request_id} \((\d+) tokens?\)", page.text)[1])


def by_shell(site, *arguments):
    return int(re.fullmatch(r"\S+ aborted after (\d+) tokens\n", site.run("abort", *arguments, "--note=why").stdout)[1])


SHELL_USER = getpass.getuser()
WAYS_TO_ABORT = {
    "rest id": (lambda site, id, label: by_rest(site.ana, req_ids=[id]), "api", "ana"),
    "rest choice": (lambda site, id, label: by_rest(site.ana, req_ids=[f"{id}_0"]), "api", "ana"),
    "rest label": (lambda site, id, label: by_rest(site.ana, req_ids=[label]), "api", "ana"),
    "rest all": (lambda site, id, label: by_rest(site.ana, stop_all=True), "api", "ana"),
    "rest record": (lambda site, id, label: by_record(site.ana, id), "api", "ana"),
    "operator id": (lambda site, id, label: by_rest(site.operator, req_ids=[id]), "api", "admin"),
    "operator all": (lambda site, id, label: by_rest(site.operator, abort_all=True), "api", "admin"),
    "websocket id": (lambda site, id, label: by_websocket(site.operator, id, id), "websocket", "admin"),
    "websocket label": (lambda site, id, label: by_websocket(site.ana, label, id), "websocket", "ana"),
    "admin selected": (lambda site, id, label: by_admin(site, id, everything=False), "admin", "admin"),
    "admin all": (lambda site, id, label: by_admin(site, id, everything=True), "admin", "admin"),
    "shell id": (lambda site, id, label: by_shell(site, id), "cli", SHELL_USER),
    "shell label": (lambda site, id, label: by_shell(site, label), "cli", SHELL_USER),
    "shell all": (lambda site, id, label: by_shell(site, "--all"), "cli", SHELL_USER),
}


@pytest.mark.parametrize("way", WAYS_TO_ABORT)
def test_however_it_is_aborted_the_reply_the_client_and_the_record_agree(site, ana, meanwhile, way):
    (abort, via, by), label = WAYS_TO_ABORT[way], unique()
    call = meanwhile(ana.post, "/v1/chat/completions", json={"messages": HELLO, "request_id": label} | ENDLESS)
    request_id = ana.generating(label)
    count = abort(site, request_id, label)

    record = ana.record(request_id)
    cause = [record[name] for name in ("status", "abort_reason", "abort_via", "aborted_by", "abort_note")]
    assert cause == ["aborted", "requested", via, by, "why"]
    reply = call.result().json()
    [choice] = reply["choices"]
    assert count == reply["usage"]["completion_tokens"] == record["completion_tokens"] > 0
    assert (choice["message"]["content"], choice["finish_reason"]) == (record["choices"][0]["text"], "abort")
    expected = (200, None) if by == "ana" else (410, "request_aborted")
    assert (call.result().status_code, reply.get("error", {}).get("code")) == expected
    site.wait_until_idle()
    assert ana.record(request_id) == record


@pytest.mark.parametrize("by_owner", [True, False])
@pytest.mark.both_databases
def test_an_aborted_stream_ends_with_its_text_and_usage_and_an_error_unless_its_owner_asked(site, ana, by_owner):
    with ana.stream("POST", "/v1/completions", json={"prompt": "Once", "n": 3, "stream": True} | ENDLESS) as response:
        request_id, stream = response.headers["X-Request-Id"], events(response)
        chunks = [next(stream) for _ in range(9)]
        stopped = (ana if by_owner else site.operator).abort(request_id)["aborted"]
        chunks += stream
    assert chunks.pop() == "[DONE]"
    if not by_owner:
        assert chunks.pop()["error"]["code"] == "request_aborted"
    record = ana.record(request_id)
    assert chunks[-1]["usage"]["completion_tokens"] == record["completion_tokens"]
    assert all(chunk["choices"] for chunk in chunks)
    assert [text_of(chunks, index) for index in range(3)] == [choice["text"] for choice in record["choices"]]
    assert [c["finish_reason"] for chunk in chunks for c in chunk["choices"] if c["finish_reason"]] == ["abort"] * 3
    assert stopped == [
        {"request_id": f"{request_id}_{choice['index']}", "output_token_count": choice["completion_tokens"]}
        for choice in record["choices"]
    ]
    assert [event["kind"] for event in record["events"]] == ["queued", "running", "aborted"]


def test_an_abort_releases_text_that_was_held_for_a_stop_string(ana, tokenizer):
    [letter] = tokenizer.encode("a").ids
    body = {"prompt": "a", "logit_bias": {letter: 100}, "stop": "aaab", "stream": True} | ENDLESS
    with ana.stream("POST", "/v1/completions", json=body) as response:
        request_id = response.headers["X-Request-Id"]
        until(lambda: ana.record(request_id)["completion_tokens"] > 3)
        [entry] = ana.abort(request_id)["aborted"]
        text = text_of(events(response))
    assert text == "a" * entry["output_token_count"] == ana.record(request_id)["choices"][0]["text"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_raises_and_does_not_retry_when_someone_else_aborts(site, ana, meanwhile, stream):
    label = unique()
    create, extra = ana.openai().chat.completions.create, ENDLESS | {"request_id": label}
    call = meanwhile(lambda: list(create(model=FAKE_MODEL, messages=HELLO, stream=stream, extra_body=extra)))
    site.operator.abort(ana.generating(label))
    with pytest.raises(openai.APIError) as raised:
        call.result()
    assert raised.value.code == "request_aborted"
    assert len(ana.rows(label=label)) == 1


@pytest.mark.real_model
def test_aborting_one_request_does_not_change_another_in_its_batch(site, ana):
    body = {"prompt": "one, two, three,", "temperature": 0, "max_tokens": -1, "ignore_eos": True}
    aborted = site.ben.start_endless(n=2)
    survivor = ana.start_endless(**body)
    site.ben.abort(aborted)
    seen = ana.record(survivor)["completion_tokens"]
    until(lambda: ana.record(survivor)["completion_tokens"] > seen + 20)
    record = ana.record(survivor)
    assert record["status"] == "running"
    ana.abort(survivor)
    alone = ana.ended(ana.background(**body | {"max_tokens": record["completion_tokens"]}))["choices"][0]["text"]
    assert record["choices"][0]["text"] == alone


@pytest.mark.both_databases
def test_abort_all_ends_running_and_queued_requests_once(site, ana, meanwhile):
    label = unique()
    body = {"prompt": "Once", "n": 4, "request_id": label} | ENDLESS
    calls = [meanwhile(ana.post, "/v1/completions", json=body) for _ in range(4)]
    until(lambda: sorted(row["status"] for row in ana.rows(label=label)) == ["queued"] * 2 + ["running"] * 2)
    assert len(site.operator.abort(stop_all=True)["aborted"]) == 16
    assert site.operator.abort(stop_all=True) == {"aborted": [], "not_found": [], "already_finished": []}
    assert [[c["finish_reason"] for c in call.result().json()["choices"]] for call in calls] == [["abort"] * 4] * 4


def test_a_label_stops_all_of_its_owners_requests_but_no_later_one(site, ana):
    label = unique()
    mine, theirs = [ana.start_endless(request_id=label) for _ in range(2)], site.ben.start_endless(request_id=label)
    assert site.operator.abort(label)["not_found"] == [label]
    assert [entry["request_id"] for entry in ana.abort(label, mine[0])["aborted"]] == [f"{each}_0" for each in mine]
    assert ana.abort(label, mine[0], "nope") == {
        "aborted": [],
        "not_found": [label, mine[0], "nope"],
        "already_finished": [{"request_id": name, "status": "aborted"} for name in (label, mine[0])],
    }
    later = ana.start_endless(request_id=label)
    assert ana.record(later)["status"] == site.ben.record(theirs)["status"] == "running"


def test_nothing_widens_to_all(site, ana):
    live = ana.start_endless()
    near_misses = ["", live[:-1], f"{live}_1", f"{live}_", f" {live}", live.upper(), "%", "\0"]
    assert ana.abort(*near_misses) == {"aborted": [], "not_found": near_misses, "already_finished": []}
    for body in (
        {},
        {"req_ids": []},
        {"req_ids": None, "stop_all": False},
        {"req_id": [live]},
        {"req_ids": live},
        {"stop_all": "false"},
        {"stop_all": 1},
        {"stop_all": True, "req_ids": [live]},
        {"stop_all": True, "abort_all": False},
        {"stop_all": True, "dryrun": True},
        {"stop_all": True, "usr": None},
    ):
        reply = ana.post("/v1/abort_requests", json=body)
        assert (reply.status_code, bool(reply.json()["error"]["param"])) == (400, True), body
    assert ana.post(f"/api/requests/{live}/abort/", json={"dry_run": True}).status_code == 400
    assert [site.run("abort", *arguments).returncode for arguments in ([], [live, "--all"], [live[:-1]])] == [2, 2, 1]
    assert ana.record(live)["status"] == "running"


def test_aborting_a_record_is_safe_to_repeat(site, ana):
    path = f"/api/requests/{ana.start_endless()}/abort/"
    first = ana.post(path).json()
    assert (first["status"], site.operator.post(path).json()) == ("aborted", first)


def test_one_user_cannot_see_or_stop_anothers_request(site, ana):
    label = unique()
    live, ben = ana.start_endless(request_id=label), site.ben
    assert ben.get(f"/api/requests/{live}/").status_code == ben.post(f"/api/requests/{live}/abort/").status_code == 404
    assert ben.rows(label=label) == ben.rows(user="ana") == []
    assert ben.abort(live, label) == {"aborted": [], "not_found": [live, label], "already_finished": []}
    assert ben.abort(stop_all=True)["aborted"] == []
    with ben.websocket() as socket:
        for kind in ("attach", "abort"):
            socket.send(kind, id=live, ref=kind)
            assert socket.expect("error", ref=kind)["error"]["code"] == "not_found"
    assert ana.record(live)["status"] == "running"
    ana.abort(live)
    assert ben.abort(live)["already_finished"] == []


@pytest.mark.both_databases
def test_when_an_abort_races_with_the_last_token_one_ending_wins(site):
    ana, length = site.ana, 2
    for _ in range(100):
        body = {"prompt": "Once", "max_tokens": length, "ignore_eos": True, "stream": True}
        with ana.stream("POST", "/v1/completions", json=body | {"stream_options": {"include_usage": True}}) as response:
            request_id = response.headers["X-Request-Id"]
            result = ana.abort(request_id)
            *chunks, usage, _ = events(response)
        record = ana.record(request_id)
        reasons = [
            choice["finish_reason"] for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]
        ]
        assert (text_of(chunks), usage["usage"]["completion_tokens"]) == (
            record["choices"][0]["text"],
            record["completion_tokens"],
        )
        if result["aborted"]:
            assert (record["status"], reasons) == ("aborted", ["abort"])
            assert result["aborted"][0]["output_token_count"] == record["completion_tokens"] < length
        else:
            assert (record["status"], reasons, record["completion_tokens"]) == ("completed", ["length"], length)
            assert result["already_finished"] == [{"request_id": request_id, "status": "completed"}]
        # Move towards the length at which the abort and the last token arrive together.
        length = max(1, length - 1) if result["aborted"] else length + 1
