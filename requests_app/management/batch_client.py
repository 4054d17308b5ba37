"""Runs a file as a batch, through the HTTP API of a server that may be on another machine."""

import asyncio
import hashlib
import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
from django.core.management import CommandError
from tqdm import tqdm

POLL_SECONDS = 1
ENDINGS = ("completed", "failed", "cancelled", "expired")
BAR = "{percentage:3.0f}% |{bar}| {n_fmt}/{total_fmt} lines, {remaining} left{postfix}"


class UnavailableError(CommandError):
    """The server does not answer, or says that it cannot just now."""


class Progress:
    """How far a run has come. It is kept beside the file, so that the same command can go on after an interruption."""

    def __init__(self, file: Path, starts_again: bool) -> None:
        self.path = file.with_name(f"{file.name}.reins")
        with file.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").hexdigest()
        self.known: dict[str, Any] = {"sha256": digest}
        if self.path.exists() and not starts_again:
            try:
                self.known = dict(json.loads(self.path.read_bytes()))
            except (ValueError, TypeError):
                raise CommandError(f"{self.path} is damaged. Use --again to start a new batch.") from None
        if self.known.get("sha256") != digest:
            raise CommandError(f"{file} has changed since it was sent. Use --again to start a new batch.")

    def note(self, **facts: Any) -> None:
        self.known |= facts
        (draft := self.path.with_suffix(".reins-new")).write_text(json.dumps(self.known))
        draft.replace(self.path)


class BatchClient:
    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self._http, self._url = http, url.rstrip("/").removesuffix("/v1")

    async def submit(self, file: Path, progress: Progress, **fields: str) -> str:
        """Returns the batch's id. Whichever step an earlier run was interrupted at, no second batch is made."""
        if "file" not in progress.known:
            with file.open("rb") as opened:
                form = aiohttp.FormData({"purpose": "batch"}, quote_fields=False)
                form.add_field("file", opened, filename=file.name)
                progress.note(file=(await self._ask("POST", "files", data=form))["id"])
        elif "batch" not in progress.known and (found := await self._batch_of(progress.known["file"])):
            progress.note(batch=found)
        if "batch" not in progress.known:
            body = fields | {"input_file_id": progress.known["file"]}
            progress.note(batch=(await self._ask("POST", "batches", json=body))["id"])
        return progress.known["batch"]

    async def follow(self, batch_id: str) -> dict[str, Any]:
        """Shows the batch's progress until it ends, and returns it. It waits out a restart of the server."""
        batch = await self._ask("GET", f"batches/{batch_id}")
        interval = 0 if sys.stderr.isatty() else 30  # a log gets few lines
        counts = batch["request_counts"]
        options: dict[str, Any] = {"bar_format": BAR, "smoothing": 0, "miniters": 0, "mininterval": interval}
        with tqdm(total=counts["total"], initial=_ended(batch), disable=not counts["total"], **options) as bar:
            while batch["status"] not in ENDINGS:
                await asyncio.sleep(POLL_SECONDS)
                try:
                    batch = await self._ask("GET", f"batches/{batch_id}")
                    failed, waiting = batch["request_counts"]["failed"], batch.get("waiting")
                except UnavailableError:
                    failed, waiting = 0, "The server does not answer."
                notes = [f"{failed} failed"] * bool(failed) + [f"waiting: {waiting}"] * bool(waiting)
                bar.set_postfix_str(", ".join(notes), refresh=False)
                bar.update(_ended(batch) - bar.n)
        return batch

    async def download(self, file_id: str, path: Path) -> None:
        """The file appears whole or not at all."""
        draft = path.with_name(f"{path.name}.part")
        async with self._call("GET", f"files/{file_id}/content") as reply:
            with draft.open("wb") as opened:
                async for data in reply.content.iter_any():
                    opened.write(data)
        draft.replace(path)

    async def _batch_of(self, file_id: str) -> str | None:
        page: dict[str, Any] = {"has_more": True, "last_id": ""}
        while page["has_more"]:
            page = await self._ask("GET", "batches", params={"limit": 100, "after": page["last_id"]})
            for batch in page["data"]:
                if batch["input_file_id"] == file_id:
                    return batch["id"]
        return None

    async def _ask(self, method: str, route: str, **options: Any) -> Any:
        async with self._call(method, route, **options) as reply:
            return await reply.json()

    @asynccontextmanager
    async def _call(self, method: str, route: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._http.request(method, f"{self._url}/v1/{route}", **options) as reply:
                if reply.status != 200:
                    said = await reply.json() if reply.content_type == "application/json" else {}
                    message = said.get("error", {}).get("message", reply.reason)
                    kind = UnavailableError if reply.status >= 500 or reply.status == 429 else CommandError
                    raise kind(f"The server answered {reply.status}: {message}")
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            message = f"The call to {self._url} failed: {error or 'it timed out'}. Check --url, and run this again."
            raise UnavailableError(message) from None


def _ended(batch: dict[str, Any]) -> int:
    return batch["request_counts"]["completed"] + batch["request_counts"]["failed"]
