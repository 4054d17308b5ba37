"""With this folder on PYTHONPATH, an engine dies of a prompt that starts with token 666, and hangs once for 777."""

import os
import signal
import sys
import threading

if "engine" in sys.orig_argv:
    from inference.scheduler import Scheduler

    def plan(scheduler, honest=Scheduler.plan):
        spans = honest(scheduler)
        for span in spans:
            if span.sequence.tokens[0] == 666:
                os.kill(os.getpid(), signal.SIGKILL)
            if span.sequence.tokens[0] == 777 and span.start == 1:  # a resumed request starts again from 0
                threading.Event().wait()
        return spans

    Scheduler.plan = plan
