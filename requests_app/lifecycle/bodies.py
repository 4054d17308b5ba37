"""Reads the stored body and tokens of a claimed request, a part at a time, and checks that an engine can use them."""

import json
import re
from array import array
from collections.abc import Generator, Sequence
from dataclasses import replace

from django.conf import settings
from django.db import connection

from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.card import IMAGES, Limits
from inference.interface.errors import SequenceError
from inference.interface.params import SamplingParams
from requests_app.core.json_text import SMALL
from requests_app.lifecycle import chunks, images, outputs
from requests_app.lifecycle.changes import Claim
from requests_app.models import Body, Chunk

ANY_VOCABULARY = 2**31

_CHUNKS = f"""
    SELECT "first", data FROM {Chunk._meta.db_table} WHERE choice_id = %s AND "first" >= %s AND "first" < %s
    ORDER BY "first"
"""
_NEEDS_IMAGES = Limits.of(0, [IMAGES]).features
_PROMPT = re.compile(r"\[[^\[\]]*\]")


def read(
    claim: Claim, vocabulary: int = ANY_VOCABULARY, adapter: str | None = None
) -> Generator[None, None, EngineRequest]:
    """Yields between the parts of a large request, so that the caller can do other work.

    Raises SequenceError if the request is damaged.
    """
    request = claim.request
    stored_params, stored_prompts = claim.body or stored_body(request.pk)
    if stored_params is None or stored_prompts is None:
        raise _damaged("Its body is missing.")
    is_large = len(stored_params) + len(stored_prompts) > SMALL or request.pieces > outputs.CHUNK_PIECES
    pause = [None] * is_large
    try:
        yield from pause
        data = json.loads(stored_params)
        yield from pause
        params = SamplingParams.from_json(data)
        yield from pause
        _require_within(vocabulary, params.bias_arrays[0])
        _require_within(vocabulary, params.stop_token_ids)
        _require_within(vocabulary, params.allowed_array)
        _require_within(vocabulary, params.prediction)
        if stored_prompts.startswith("{"):
            params, stored_prompts = replace(params, forwarded=json.loads(stored_prompts)), "[]"
        prompts = []
        for found in _PROMPT.finditer(stored_prompts, 1):
            yield from pause
            prompts.append(json.loads(found[0]))
            _require_within(vocabulary, prompts[-1])
        choices = []
        for choice in claim.choices:
            pieces: list[int | str] = []
            while len(pieces) < choice.pieces:
                if not (some := _next_ids(choice.pk, len(pieces))):
                    raise _damaged("Some of its output is missing.")
                yield from pause
                _require_within(vocabulary, [piece for piece in some if not isinstance(piece, str)])
                pieces += some
            choices.append(OpenChoice(choice.number, pieces, choice.completion_tokens))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise _damaged(f"Its parameters or tokens cannot be read: {error}") from error
    has_all_prompts = params.choice_count(len(prompts)) == request.choice_count and (prompts or params.forwarded)
    if not (has_all_prompts and len(params.echoes) in (0, len(prompts)) and all(prompts) and choices):
        raise _damaged("Its prompts do not match its choices.")

    # A cache hit reveals what was sent before. Whoever made a key may not be allowed to know what its user sends with
    # another, so only one key, or one person behind its browser tokens or its front end, shares a scope.
    sender = request.user_id, request.key_id, request.end_user if request.by_token or request.by_front_end else None
    scope = "" if settings.REINS_SHARE_PREFIXES and not params.cache_salt else ascii((sender, params.cache_salt))
    media = (yield from images.read(request.pk)) if (request.features_needed or 0) & _NEEDS_IMAGES else ()
    if media is None:
        raise _damaged("One of its images has been removed.")
    (priority, owner), may_be_billed = request.rank_in_engine, bool(request.started_at)
    return EngineRequest(claim.key, prompts, params, choices, priority, owner, scope, may_be_billed, media, adapter)


def prompt_texts(stored_prompts: str | None) -> list[str]:
    """Each prompt's token ids, as JSON. A body that is blanked, or is for a chat upstream, has none."""
    return _PROMPT.findall(stored_prompts, 1) if stored_prompts and stored_prompts.startswith("[") else []


def stored_body(request: int) -> Sequence[str | None]:
    """The JSON of its parameters and of its prompts."""
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT params, prompts FROM {Body._meta.db_table} WHERE request_id = %s", [request])
        return cursor.fetchone() or (None, None)


def _next_ids(choice: int, start: int) -> list[int | str]:
    """Some of a choice's stored tokens from `start` on, up to any gap."""
    found: list[int | str] = []
    with connection.cursor() as cursor:
        cursor.execute(_CHUNKS, [choice, start, start + outputs.CHUNK_PIECES])
        for first, text in cursor.fetchall():
            found += chunks.ids(text) if first == start + len(found) else []
    return found


def _require_within(vocabulary: int, tokens: Sequence[int]) -> None:
    if tokens and (min(array("q", tokens)) < 0 or max(tokens) >= vocabulary):  # the array takes only integers
        raise _damaged("It has a token id outside the model's vocabulary.")


def _damaged(detail: str) -> SequenceError:
    return SequenceError("engine_error", f"The stored request is damaged, so send it again. {detail}")
