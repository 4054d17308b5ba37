import signal
from types import SimpleNamespace

import pytest

from reins.supervisor import hangups


@pytest.fixture
def world(monkeypatch):
    world = SimpleNamespace(now=100.0, has_terminal=True)
    monkeypatch.setattr(hangups, "time", SimpleNamespace(monotonic=lambda: world.now))
    monkeypatch.setattr(hangups, "_has_terminal", lambda: world.has_terminal)
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield world
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize(
    ("story", "outcomes"),
    [
        ("signal wait signal", ["reload", "reload"]),
        ("close signal", ["stop"]),
        ("signal close", ["stop"]),
        ("close wait signal", ["reload"]),
        ("nohup close signal", []),
        ("nohup close signal wait signal", ["reload"]),
    ],
)
def test_a_signal_is_the_terminals_only_if_that_closes_at_the_same_moment(world, story, outcomes):
    if "nohup" in story:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    watched, seen = hangups.Hangups(), []
    for event in [*story.split(), "wait"]:
        world.now += 5 if event == "wait" else 0.1
        world.has_terminal &= event != "close"
        if event == "signal":
            signal.raise_signal(signal.SIGHUP)
        if watched.has_terminal_closed():
            seen.append("stop")
            break
        seen += ["reload"] * watched.take_reload()
    assert seen == outcomes
