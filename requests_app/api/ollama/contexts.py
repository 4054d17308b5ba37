"""The `context` of /api/generate: a list of numbers that a client sends back, to continue a conversation.

Ollama's are token ids. These are the turns' texts, three bytes to a number, so they also work for a model whose
tokenizer Reins lacks, and after its weights have changed. The caller alone holds them, and nothing is looked up.
"""

from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np

from requests_app.core.errors import invalid

MOST_CHARACTERS = 2**16  # of all the turns, which a call keeps in memory until its reply has ended
_MARK = 2**24  # It comes first, and is no token's id.
_END = b"\xff"  # of a turn. UTF-8 never has this byte, nor the next
_PADDING = b"\xfe"


def pack(turns: list[str]) -> list[int] | None:
    """The user's and the model's turns alternate. The oldest that do not fit are left out, as Ollama does."""
    room, first = MOST_CHARACTERS, len(turns)
    while first and (room := room - len(turns[first - 2]) - len(turns[first - 1]) - 2) >= 0:
        first -= 2
    data = b"".join(turn.encode(errors="surrogatepass") + _END for turn in turns[first:])
    triples = np.frombuffer(data + _PADDING * (-len(data) % 3), np.uint8).reshape(-1, 3)
    return [_MARK, *(triples @ [2**16, 2**8, 1]).tolist()] if data else None


def unpack(numbers: Any) -> list[str]:
    if not numbers:
        return []
    # A character takes at most four bytes.
    if isinstance(numbers, list) and numbers[0] == _MARK and len(numbers) <= 2 * MOST_CHARACTERS:
        with suppress(OverflowError, TypeError, UnicodeError):
            data = b"".join(int.to_bytes(number, 3) for number in numbers[1:]).rstrip(_PADDING)
            *turns, rest = (each.decode(errors="surrogatepass") for each in data.split(_END))
            if not rest and len(turns) % 2 == 0:
                return turns
    raise invalid("context", "must be that of an earlier reply from Reins. Send it back as it came, or leave it out")


def as_messages(turns: list[Any]) -> list[dict[str, Any]]:
    return [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), turns)]
