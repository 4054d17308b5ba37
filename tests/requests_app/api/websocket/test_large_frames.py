import json

import pytest


def test_frames_of_any_size_are_admitted_in_the_order_sent(ana):
    with ana.websocket() as socket:
        for ref, size in enumerate([3_000_000, 0, 100_000, 0]):
            socket.send("generate", ref=ref, prompt="a", max_tokens=1, padding="x" * size)
        socket.expect("accepted", ref=3)
        assert [frame["ref"] for frame in socket.seen if frame["type"] == "accepted"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("frame", "words"),
    [({"padding": [[]] * 600_000}, "500000 strings"), ({"ref": "x" * 5000}, "4096 bytes")],
    ids=["too many values", "a long ref"],
)
def test_a_frame_past_a_limit_is_refused_and_the_socket_goes_on(ana, frame, words):
    with ana.websocket() as socket:
        socket.connection.send(json.dumps({"type": "generate", "prompt": "a"} | frame))
        assert words in socket.expect("error")["error"]["message"]
        assert socket.expect("done", id=socket.generate(prompt="a", max_tokens=1))["status"] == "completed"
