"""The messages that a stored response was given, and how one that continues it shares their storage."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

from django.db.models import TextField
from django.db.models.functions import Cast

from requests_app.api.decoding import decode
from requests_app.core import json_text
from requests_app.lifecycle import passages
from requests_app.lifecycle.passages import NewPassage, StoredPassage
from requests_app.models import Body

Message = dict[str, Any]


@dataclass(frozen=True)
class Transcript:
    """A response's messages, without its instructions."""

    messages: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)  # the list of each item that has brought some
    chain: list[StoredPassage] = field(default_factory=list)  # the passages that have the first of the messages

    @property
    def history(self) -> str | None:
        return self.chain[-1].history if self.chain else None

    def to_extend(self) -> list[Message]:
        """A list that may be changed at its end."""
        return self.messages[:-1] + copy.deepcopy(self.messages[-1:])

    def passage_for(self, messages: list[Message], history: str | None) -> NewPassage:
        """Its parent is the last passage up to which the messages are the same, so it keeps no removed text alive."""
        same = next(
            (at for at, (old, new) in enumerate(zip(self.messages, messages, strict=False)) if old != new), None
        )
        same = min(len(self.messages), len(messages)) if same is None else same
        parent = next((each for each in reversed(self.chain) if each.length <= same), None)
        text = json_text.dumps(messages[parent.length if parent else 0 :])
        return NewPassage(parent.pk if parent else None, text, messages, history)


class StoredTranscript:
    """Make it within a database snapshot. Its size is known before it is parsed."""

    def __init__(self, request: int) -> None:
        body = Body.objects.filter(request=request).values_list("passage", Cast("conversation", TextField()))
        passage, rest = body.first() or (None, None)
        self.is_erased = passage is None and rest is None
        self._chain = passages.read(passage) if passage else []
        self._texts = [*(each.text for each in self._chain), rest or "[]"]
        self.size = sum(map(len, self._texts))

    def parse(self) -> Transcript:
        messages = decode(f"[{','.join(text[1:-1] for text in self._texts if text != '[]')}]", depth=math.inf)
        tools = messages.pop()["tools"] if messages and "tools" in messages[-1] else []
        return Transcript(messages, tools, self._chain)


def tools_message(tools: list[Any]) -> list[Message]:
    """The tools that items have brought are stored as one more message, which no template is given."""
    return [{"role": "system", "content": "", "tools": tools}] if tools else []
