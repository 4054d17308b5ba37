"""Floods a server from one ordinary key, and measures what the other users notice.

Each shared resource has its own guard. When you add a field or a route, add its worst case to `floods.py`.

- Sockets and the event loop: reads, unsent bytes and the start of calls are shared by user (`server/connections.py`).
- Parsing: a body is scanned first, and large JSON is handled in parts (`api/decoding.py`, `core/json_text.py`).
- Chat templates: each loop and macro looks at the clock, and the text is counted (`text/template_limits.py`).
- The cost of one call: products of limits are added up before any row is queued (`admission/costs.py`).
- Threads and the writer: the user who has had the least time goes next, and aborts have their own (`core/threads.py`).
- Memory for replies: a large one is built as its client reads it (`api/replies.py`, `core/reply_memory.py`).
- Streams that are behind: each user's are read from the database separately (`streaming/catch_up.py`).
- Schemas: a child compiles each under a budget, and masks have a thread per user (`text/sandbox.py`, `matchers.py`).
- The queue, slots, the KV cache and step time: users take turns (`interface/fairness.py`, `scheduler/planner.py`).
- An engine's worker: large bodies and outputs are handled in slices, between flushes (`worker/worker.py`).
"""
