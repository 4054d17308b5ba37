import json
from contextlib import ExitStack

import pytest

from tests.harness.site import ENDLESS, HELLO

PADDING = [[]] * 200_000  # it takes 14 MB once it is parsed
CALLS = 12


@pytest.mark.slow
def test_a_body_is_not_kept_once_it_has_been_admitted_or_refused(own_site):
    client, web = own_site.serve_fake("--max-sequences=1").operator, own_site.child("web")
    client.start_endless()

    def send_all():
        for route, body in ("chat/completions", {"messages": HELLO}), ("responses", {"input": "a"}):
            data = json.dumps(body | {"stream": True, "padding": PADDING})
            assert streams.enter_context(client.stream("POST", f"/v1/{route}", content=data)).status_code == 200
        socket.generate(prompt="a", padding=PADDING, **ENDLESS)
        assert client.post("/v1/completions", json={"prompt": "", "padding": PADDING}).status_code == 400

    with ExitStack() as streams, client.websocket() as socket:
        send_all()
        before = web.memory_info().rss
        for _ in range(CALLS):
            send_all()
        assert web.memory_info().rss - before < CALLS * 7e6
