"""How a long-running process learns that it should stop."""

import os
import signal
import threading
from collections.abc import Callable

SUPERVISED = "REINS_SUPERVISED"  # set for a child whose standard input is a pipe from its supervisor


def on_stop_request(stop: Callable[[], object]) -> None:
    """Call `stop`, on a thread of its own, at SIGTERM or Ctrl-C, or when the supervisor dies."""

    def handle(*signal_and_frame: object) -> None:
        # A handler interrupts the main thread, which may be holding a lock that `stop` needs.
        threading.Thread(target=stop, daemon=True).start()

    def watch_supervisor() -> None:
        while os.read(0, 1):
            pass
        stop()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle)
    if os.environ.get(SUPERVISED):
        threading.Thread(target=watch_supervisor, name="supervisor", daemon=True).start()
