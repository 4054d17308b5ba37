"""The statements that every request goes through. Each serves a whole batch of requests."""

from requests_app.core.database import indexed_by
from requests_app.core.statements import (
    BYTES,
    LOCKED,
    NOW,
    UNLESS_LOCKED,
    Insert,
    Select,
    SelectObjects,
    Update,
    among,
    given,
)
from requests_app.models import (
    ApiKey,
    Body,
    Choice,
    Chunk,
    Event,
    Pause,
    Price,
    RecentTokens,
    Reference,
    Request,
    Team,
    VersionSpan,
    Webhook,
)
from requests_app.models.requests import IS_QUEUED

SMALL_BODY = 2**16  # bytes of a column that a claim reads
SHORT_CHUNK = 2**12  # bytes. Merging a longer chunk would save too little

_REQUEST, _KEY, _TEAM, _PAUSE = (model._meta.db_table for model in (Request, ApiKey, Team, Pause))
_BODY, _CHOICE, _CHUNK = (model._meta.db_table for model in (Body, Choice, Chunk))

# The kinds of limit that the request's key or team has, as bits.
SPENDING, TOKEN_RATE = 1, 2
_LIMITS = " | ".join(
    f"""coalesce((
        SELECT CASE WHEN coalesce(tokens_per_day, budget_per_month) IS NULL THEN 0 ELSE {SPENDING} END
        + CASE WHEN tokens_per_minute IS NULL THEN 0 ELSE {TOKEN_RATE} END FROM {table} WHERE id = request.{kind}_id
    ), 0)"""
    for kind, table in (("key", _KEY), ("team", _TEAM))
)

# Admitting

_IN_QUEUE = f"FROM {_REQUEST} WHERE {IS_QUEUED} AND revision_id = given.revision AND priority = given.priority"
_SENDERS = given({"sender": "bigint", "key": "bigint", "model": "text", "revision": "bigint", "priority": "integer"})
GATE = Select(
    [
        f"(SELECT min(scope) FROM {_PAUSE} WHERE scope = 'all' OR user_id = given.sender OR key_id = given.key)",
        f"EXISTS (SELECT 1 FROM {_KEY} WHERE id = given.key AND revoked_at IS NOT NULL)",
        f"(SELECT coalesce(min(turn), 0) {_IN_QUEUE} AND losses = 0)",
        f"(SELECT max(turn) {_IN_QUEUE} AND user_id = given.sender)",
        *("price.input", "coalesce(price.cached_input, price.input)", "price.output"),
        *("given.sender", "given.key", "given.model", "given.revision", "given.priority"),
    ],
    f"FROM {_SENDERS} LEFT JOIN {Price._meta.db_table} AS price ON price.model = given.model",
    once=[f"(SELECT coalesce(max(id), 0) FROM {_REQUEST})"],
)

_SET_LATER = {
    *("id", "engine_id", "reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens"),
    *("started_at", "first_token_at", "finished_at", "blanked_at", "parked_at", "carried_at", "declined_at"),
    *("abort_reason", "abort_via", "aborted_by", "aborter_id", "audit_id", "error"),
}
ADD_REQUESTS = Insert(Request, [f.attname for f in Request._meta.concrete_fields if f.attname not in _SET_LATER])
# A body may be too large to encode as JSON once more, so this one is for `database.write_rows`.
ADD_BODIES = f"INSERT INTO {_BODY} (request_id, input, params, prompts, conversation, passage_id) {{values}}"
ADD_CHOICES = f"""
    INSERT INTO {_CHOICE} (request_id, "index", completion_tokens, pieces, held, held_part)
    SELECT request, "index", 0, 0, '', 'content' FROM {given({"request": "bigint", "index": "integer"})}
"""
_COPIES = f"""
    FROM {given({"source": "bigint", "target": "bigint"})} CROSS JOIN {_CHOICE} AS earlier CROSS JOIN {_CHOICE} AS later
"""
_MATCHED = 'earlier.request_id = given.source AND later.request_id = given.target AND later."index" = earlier."index"'
COPY_CHOICES = f"""
    UPDATE {_CHOICE} SET pieces = copied.pieces, completion_tokens = copied.completion_tokens, held = copied.held,
    held_part = copied.held_part, finish_reason = nullif(copied.finish_reason, 'abort') FROM (
        SELECT later.id AS pk, earlier.pieces, earlier.completion_tokens, earlier.held, earlier.held_part,
        earlier.finish_reason {_COPIES} WHERE {_MATCHED}
    ) AS copied WHERE id = copied.pk
"""
COPY_CHUNKS = f"""
    INSERT INTO {_CHUNK} (choice_id, "first", "count", data) SELECT later.id, "first", "count", data
    {_COPIES} CROSS JOIN {_CHUNK} AS chunk WHERE {_MATCHED} AND chunk.choice_id = earlier.id
"""
ADD_REFERENCES = Insert(Reference)
# A row for each second, and one for second 0 with the output that live requests are expected to write yet.
RECENT_TOKENS = {
    kind: Select(
        ["second", "tokens"],
        f"""FROM (
            SELECT second, tokens FROM {RecentTokens._meta.db_table}
            WHERE kind = '{kind}' AND owner = %s AND second > %s AND (NOT of_lines OR %s)
            UNION ALL SELECT 0, coalesce(sum(
                CASE WHEN output_limit - completion_tokens < %s * choice_count THEN output_limit - completion_tokens
                ELSE %s * choice_count END
            ), 0) FROM {_REQUEST} {indexed_by(index)}
            WHERE {kind}_id IS NOT NULL AND {kind}_id = %s AND finished_at IS NULL AND parked_at IS NULL
            AND endpoint NOT IN ('embeddings', 'rerank') AND (batch_id IS NULL OR %s)
        ) AS recent""",
    )
    for kind, index in (("key", "request_live"), ("team", "request_team_live"))
}
WITH_FALLBACKS = SelectObjects(
    Request,
    "request",
    ["id", "user_id", "turn", "fallbacks", "declined_at"],
    f"""FROM {_REQUEST} AS request {indexed_by("request_fallbacks")} WHERE {IS_QUEUED} AND fallbacks IS NOT NULL
    AND pieces = 0 AND (started_at IS NULL OR NOT counts_estimated)
    AND (declined_at IS NOT NULL OR NOT {among("model", "text")})""",
)

# Claiming

_CLAIMABLE = f"""
    FROM {_REQUEST} AS request {indexed_by("request_queued")}
    WHERE {IS_QUEUED} AND revision_id = %s AND context_needed <= %s AND (features_needed & %s) = 0 AND batch_id IS NULL
    AND declined_at IS NULL AND (deadline IS NULL OR deadline > %s)
    AND NOT EXISTS (SELECT 1 FROM {_PAUSE} WHERE engine_id = %s)
    AND NOT {among("id")} AND id = coalesce(CAST(%s AS bigint), id) AND attempts >= moved_after + %s
    AND id <= coalesce(CAST(%s AS bigint), id) AND (adapter_id IS NULL OR {among("adapter_id")})
"""
_IN_ORDER = f"{_CLAIMABLE} AND priority <= %s AND NOT {among('user_id')} ORDER BY losses DESC, priority, turn, id"
FIRST_PRIORITY = Select(["priority"], f"{_CLAIMABLE} AND losses = 0 ORDER BY priority LIMIT 1")
CLAIMABLE = Select(["id"], f"{_IN_ORDER} LIMIT %s")
CANDIDATES = SelectObjects(
    Request,
    "request",
    [
        *("id", "public_id", "user_id", "key_id", "team_id", "batch_id", "end_user", "by_token", "by_front_end"),
        *("endpoint", "weights", "priority", "attempts", "losses", "choice_count", "pieces"),
        *("created_at", "started_at", "carried_at"),
        *("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens", "counts_estimated"),
        *("hidden_cached_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens"),
        *("input_price", "cached_price", "output_price", "cost", "fallbacks", "adapter_id", "features_needed"),
    ],
    f"{_IN_ORDER} LIMIT %s {UNLESS_LOCKED}",
    extra={
        "is_limited": f"({_LIMITS}) & {SPENDING}",
        "first_choice": f'(SELECT id FROM {_CHOICE} WHERE request_id = request.id AND "index" = 0)',
    },
)
_SMALL_BODY = ", ".join(
    f"(SELECT {column} FROM {_BODY} WHERE request_id = id AND {BYTES}({column}) <= {SMALL_BODY})"
    for column in ("params", "prompts")
)
# Engines of one revision may name it differently, and the upstreams of one model may be different models.
START = f"""
    UPDATE {_REQUEST} SET status = 'running', engine_id = %s, attempts = attempts + 1,
    started_at = coalesce(started_at, %s),
    weights = CASE WHEN pieces = 0 AND adapter_id IS NULL THEN %s ELSE weights END,
    cost = CASE WHEN started_at IS NULL THEN prompt_tokens * input_price ELSE cost END
    WHERE {among("id")} RETURNING id, {_SMALL_BODY}
"""
ADD_EVENTS = Insert(Event, ["request_id", "kind", "at", "engine_id", "cause"])
RUNNING = Select(["id", "public_id"], f"FROM {_REQUEST} WHERE engine_id = %s AND finished_at IS NULL")

# Appending

# Only the ids can use an index here. Another would read all that is live, for a commit of a few requests.
ATTEMPTS = Select(
    [
        "id",
        "attempts",
        "pieces",
        "web_id",
        "prompt_tokens + completion_tokens",
        "coalesce(cost, 0)",
        _LIMITS,
    ],
    f"""FROM {_REQUEST} AS request
    WHERE {among("id")} AND engine_id + 0 = %s AND status || '' = 'running' ORDER BY id {LOCKED}""",
    once=[NOW, f"(SELECT min(id) FROM {Webhook._meta.db_table})"],
)
ADD_CHUNKS = Insert(Chunk, ["choice_id", "first", "count", "data"])
ADD_SPANS = Insert(VersionSpan, ["request_id", "choice", "start", "version"])
ADD_LARGE_CHUNKS = f'INSERT INTO {_CHUNK} (choice_id, "first", "count", data) {{values}}'
ADVANCE_CHOICES = Update(Choice, ["pieces", "completion_tokens", "held", "held_part", "finish_reason"])
_COUNTS = [
    *("pieces", "completion_tokens", "cached_tokens", "counts_estimated", "reasoning_tokens"),
    *("accepted_prediction_tokens", "rejected_prediction_tokens", "hidden_cached_tokens", "prompt_tokens", "cost"),
]
_FIRST_TOKEN = "first_token_at = coalesce(first_token_at, %s)"
# These are two statements, since SQLite rewrites every index of a column that is set, even to the same value.
ADVANCE = Update(Request, _COUNTS, [_FIRST_TOKEN])
COMPLETE = Update(Request, _COUNTS, [_FIRST_TOKEN, "status = 'completed'", "finished_at = %s"])

# Ending

CHOICES = Select(
    ["request_id", "id", '"index"', "pieces", "completion_tokens", "finish_reason", "held", "held_part"],
    f'FROM {_CHOICE} WHERE {among("request_id")} ORDER BY request_id, "index"',
)
ALL_CHUNKS = f"""
    SELECT choice_id, data FROM {_CHOICE} AS choice CROSS JOIN {_CHUNK} AS chunk
    WHERE {among("request_id")} AND choice_id = choice.id ORDER BY choice_id, "first"
"""
_OPEN = f"{among('request_id')} AND finish_reason IS NULL"
OPEN_CHOICES = Select(["request_id", '"index"', "completion_tokens"], f"FROM {_CHOICE} WHERE {_OPEN}")
FINISH_CHOICES = f"UPDATE {_CHOICE} SET finish_reason = %s WHERE {_OPEN}"

# Settling

UNSETTLED = SelectObjects(
    Request,
    "request",
    [
        *("id", "user_id", "end_user", "model", "revision_id", "endpoint", "status", "abort_reason", "cost", "pieces"),
        *("prompt_tokens", "cached_tokens", "hidden_cached_tokens", "completion_tokens"),
        *("accepted_prediction_tokens", "rejected_prediction_tokens"),
        *("created_at", "carried_at", "started_at", "first_token_at", "finished_at"),
    ],
    f"""FROM {_REQUEST} AS request {indexed_by("request_to_settle")}
    WHERE NOT settled AND finished_at IS NOT NULL ORDER BY finished_at LIMIT %s {UNLESS_LOCKED}""",
    extra={
        "key_name": f"coalesce((SELECT public_id FROM {_KEY} WHERE id = request.key_id), '')",
        "team_name": f"coalesce((SELECT name FROM {_TEAM} WHERE id = request.team_id), '')",
    },
)
SHORT_CHUNKS = Select(
    ["request_id", "chunk.id", "choice_id", '"first"', '"count"', "data"],
    f"""FROM {_CHOICE} AS choice CROSS JOIN {_CHUNK} AS chunk
    WHERE {among("request_id")} AND choice_id = choice.id AND "count" < %s AND "count" < pieces
    AND {BYTES}(data) < {SHORT_CHUNK} ORDER BY request_id, "index", "first" LIMIT %s""",
)
DELETE_CHUNKS = f"DELETE FROM {_CHUNK} WHERE {among('id')}"
SETTLE = f"UPDATE {_REQUEST} SET settled = TRUE WHERE {among('id')}"
