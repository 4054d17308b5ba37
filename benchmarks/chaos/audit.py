"""Compares what the clients received, and what the engines report, with the stored records."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.chaos.clients import Client

ENDINGS = ("completed", "aborted", "failed", "rejected")


@dataclass
class Evidence:
    clients: list[Client]
    stuck: list[str]  # the labels of clients that were still waiting at the end
    records: dict[str, dict[str, Any]]
    engines: list[dict[str, Any]]
    undisturbed: list[list[str]]  # for each body, the texts of its choices in a run without faults
    log: str
    batches: list[dict[str, Any]]  # each with the `lines` of its two files
    lines_per_batch: int  # they are the first bodies, in order
    heard: set[tuple[str, str]]  # the type and the subject of each event that the webhook has taken


def violations(evidence: Evidence) -> list[str]:
    found = [f"{label} never got an answer" for label in evidence.stuck]
    found += [f"{e['id']} leaked: {e}" for e in evidence.engines if e["sequences"] or e["kv_tokens_used"]]
    if len(evidence.engines) != 2:
        found.append("the engines did not both come back")
    found += re.findall(r".*\nTraceback.*\n(?: .*\n)*.*", evidence.log)
    clients = {client.label: client for client in evidence.clients}
    for record in evidence.records.values():
        number = int(record["custom_id"]) if record["batch"] else clients[record["label"]].body_number
        undisturbed = evidence.undisturbed[number]
        found += [f"{record['id']} {fault}" for fault in _record_faults(record, undisturbed)]
    for client in evidence.clients:
        found += [f"{client.label} {fault}" for fault in _client_faults(client, evidence.records)]
    found += [f"{batch['id']} {fault}" for batch in evidence.batches for fault in _batch_faults(batch, evidence)]
    expected = expected_events(evidence)
    found += [f"the event {event} was lost" for event in expected - evidence.heard]
    found += [f"the event {event} reports what did not happen" for event in evidence.heard - expected]
    completions = Counter(r["label"] for r in evidence.records.values() if r["status"] == "completed" and r["label"])
    keyed = [label for label, count in completions.items() if count > 1 and clients[label].transport != "websocket"]
    return found + [f"{label} ran twice under one Idempotency-Key" for label in keyed]


def expected_events(evidence: Evidence) -> set[tuple[str, str]]:
    ended = (record for record in evidence.records.values() if record["status"] != "rejected")
    return {(f"request.{each['status']}", each["id"]) for each in ended} | {
        (f"batch.{batch['status']}", batch["id"]) for batch in evidence.batches
    }


def _batch_faults(batch: dict[str, Any], evidence: Evidence) -> Iterator[str]:
    numbers = list(range(evidence.lines_per_batch))
    records = [record for record in evidence.records.values() if record["batch"] == batch["id"]]
    if batch["status"] != "completed" or sorted(int(line["custom_id"]) for line in batch["lines"]) != numbers:
        yield "lost or repeated a line"
    if sorted(int(record["custom_id"]) for record in records) != numbers:
        yield "does not have one record for each line"
    for line in batch["lines"]:
        texts = [choice["text"] for choice in line["response"]["body"].get("choices", ())]
        is_explained = line["error"] and line["error"]["code"] == "engine_error"  # too many faults struck one line
        if texts != evidence.undisturbed[int(line["custom_id"])] and not is_explained:
            yield f"has a result that differs from an undisturbed run: {line['error']}"


def _record_faults(record: dict[str, Any], undisturbed: list[str]) -> Iterator[str]:
    kinds = [event["kind"] for event in record["events"]]
    if record["status"] not in ENDINGS:
        yield "is still live"
    elif [kind for kind in kinds if kind in ENDINGS] != [record["status"]] or kinds[-1] != record["status"]:
        yield f"did not end once: {kinds}"
    if record["completion_tokens"] != sum(choice["completion_tokens"] for choice in record["choices"]):
        yield "has counts that do not add up"
    for choice, whole in zip(record["choices"], undisturbed, strict=False):
        if choice["text"] != whole if choice["finish_reason"] == "length" else not whole.startswith(choice["text"]):
            yield "differs from an undisturbed run"


def _client_faults(client: Client, records: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield from (f"got an error that no fault explains: {message}" for message in client.unexpected_errors)
    for received in client.received:
        if (record := records.get(received.id)) is None:
            yield f"holds the id {received.id}, which has no record"
            continue
        texts = {choice["index"]: choice["text"] for choice in record["choices"]}
        if not all(texts[index].startswith(text) for index, text in received.texts.items()):
            yield "holds text that its record lacks"
        elif received.endings and any(received.texts[index] != text for index, text in texts.items()):
            yield "was given an ending without all of its text"
        if (received.endings or received.closed_cleanly) and received.endings != [record["completion_tokens"]]:
            yield f"was given the endings {received.endings}, for {record['completion_tokens']} tokens"
    for name, count in client.abort_counts.items():
        public_id, _, index = name.rpartition("_")
        if records[public_id]["choices"][int(index)]["completion_tokens"] != count:
            yield "was given an abort's count that was not final"
