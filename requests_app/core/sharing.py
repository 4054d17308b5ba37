"""Says whose work a task or a thread is doing, so that fair queues can charge it to them."""

from contextvars import ContextVar

Owner = int | str  # a user's primary key, or one of the two names below
PROCESS = "process"  # the process's own background work
ANONYMOUS = "anonymous"  # every client that has not been identified

# Whom the work that the current task or thread starts is charged to.
owner: ContextVar[Owner] = ContextVar("owner", default=PROCESS)
