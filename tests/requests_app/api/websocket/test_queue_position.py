import json
import subprocess
from pathlib import Path

import pytest

from benchmarks.services import TIMEOUT

SHORT = {"prompt": "Once", "max_tokens": 2, "ignore_eos": True}
REINS_JS = Path(__file__).parents[4] / "requests_app/static/reins/reins.js"


def positions(socket, request_id):
    return [frame["queue_position"] for frame in socket.seen if frame["id"] == request_id and "queue_position" in frame]


@pytest.mark.both_databases
def test_a_client_is_told_its_position_and_each_change_if_it_asks(site, ana, fill_engine):
    filler = fill_engine()
    with ana.websocket() as socket, ana.websocket() as watcher:
        first, silent = socket.generate(**SHORT), socket.generate(**SHORT)
        told = socket.generate(**SHORT, queue_updates=True)
        watcher.send("attach", id=told, queue_updates=True)
        watcher.expect("queue", queue_position=3)
        ana.abort(first)
        socket.expect("queue", id=told, queue_position=2)
        watcher.expect("queue", queue_position=2)
        assert ana.record(told)["queue_position"] == 2
        site.operator.abort(filler)
        for request_id in silent, told:
            assert socket.expect("done", id=request_id)["status"] == "completed"
    assert (positions(socket, first), positions(socket, silent)) == ([1], [2])
    assert positions(socket, told) in ([3, 2, None], [3, 2, 1, None])


def test_requests_that_are_sent_together_are_accepted_in_order_with_their_positions(ana, fill_engine):
    fill_engine()
    with ana.websocket() as socket:
        for ref in range(1, 41):
            socket.send("generate", ref=ref, **SHORT)
        socket.expect("accepted", ref=40)
    assert [(frame["ref"], frame["queue_position"]) for frame in socket.seen] == [(n, n) for n in range(1, 41)]


@pytest.mark.needs("node")
def test_reins_js_reports_the_position_until_the_request_starts(site, ana, fill_engine, tmp_path):
    filler, ahead = fill_engine(), ana.background(**SHORT)
    (tmp_path / "reins.mjs").write_text(REINS_JS.read_text())
    (tmp_path / "main.mjs").write_text(f"""
        import {{Reins}} from "./reins.mjs";
        const reins = new Reins({json.dumps({"url": site.url, "key": ana.key})});
        const generation = reins.generate({json.dumps(SHORT)}, {{onQueue: (position) => console.log(`${{position}}`)}});
        console.log((await generation.done).status);
    """)
    command = ["node", "--experimental-websocket", tmp_path / "main.mjs"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
        try:
            assert node.stdout.readline() == "2\n"
            ana.abort(ahead)
            assert node.stdout.readline() == "1\n"
            site.operator.abort(filler)
            assert node.communicate(timeout=TIMEOUT)[0].split() == ["null", "completed"]
        finally:
            node.kill()
