"""Every change of a request's state, and the checks and bookkeeping that go with one."""
