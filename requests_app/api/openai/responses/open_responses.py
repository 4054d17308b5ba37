"""The few places in which the Open Responses specification and OpenAI's API cannot both be followed.

A client chooses the specification with the header `OpenResponses-Version`.
"""

from typing import Any

Json = dict[str, Any]

HEADER = "OpenResponses-Version"
END = "data: [DONE]\n\n"

_EFFORTS = {"minimal": "low", "max": "xhigh"}


def response(given: Json) -> Json:
    """The specification has only function tools, fewer efforts, and null in the place of a format's schema."""
    text, reasoning = given["text"], given["reasoning"]
    if text["format"].get("type") == "json_schema":
        text = text | {"format": text["format"] | {"schema": None}}
    return given | {
        "tools": [tool for tool in given["tools"] if tool["type"] == "function"],
        "text": text,
        "reasoning": reasoning | {"effort": _EFFORTS.get(str(reasoning["effort"]), reasoning["effort"])},
    }


def events(given: list[Json]) -> list[Json]:
    """Thinking's events have other names, and an error comes before the last event, which is then a failure."""
    changed: list[Json] = [
        event
        | {"type": event["type"].replace(".reasoning_text.", ".reasoning.")}
        | ({"response": response(event["response"])} if "response" in event else {})
        for event in given
    ]
    if changed and changed[-1]["type"] == "error":
        *others, last, error = changed
        failed = last["response"] | {"error": {name: error[name] for name in ("code", "message")}}
        failure = {"type": "response.failed", "response": failed, "sequence_number": error["sequence_number"]}
        return [*others, error | {"sequence_number": last["sequence_number"]}, failure]
    return changed
