"""Stops a chat template that runs too long or writes too much.

A template is the model's own program. Its loops may be quadratic, and it may repeat a caller's value for each message.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_EVENTS_PER_CHECK = 256


class OverBudget(BaseException):
    """It is no Exception, because Jinja takes some of those to mean that a value is undefined, and goes on."""

    def __init__(self, is_time: bool) -> None:
        self.is_time = is_time


@contextmanager
def limited(seconds: float, characters: int) -> Iterator[None]:
    """Jinja has no limits of its own, so this watches the calls that the current thread makes, as a profiler does."""
    deadline, events, written = time.thread_time() + seconds, 0, 0

    def watch(frame: FrameType, event: str, value: Any) -> None:
        nonlocal events, written
        # A compiled template is a generator named `root`, and each part of the text is a value that it yields.
        if type(value) is str and frame.f_code.co_name == "root" and (written := written + len(value)) > characters:
            raise OverBudget(is_time=False)
        if event == "call" and frame.f_code.co_name == "render_jinja_template":  # The limit is on each rendering.
            written = 0
        if (events := events + 1) % _EVENTS_PER_CHECK == 0 and time.thread_time() > deadline:
            raise OverBudget(is_time=True)

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(before)
