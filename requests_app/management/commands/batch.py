import asyncio
import json
import os
import re
from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
from django.conf import settings
from django.core.management import CommandError

from requests_app.core import limits
from requests_app.management import base
from requests_app.management.batch_client import BatchClient, Progress

DEFAULT_URL = "http://127.0.0.1:8000"


class Command(base.Command):
    help = (
        "Run a JSONL file of requests as a batch, and write its results. Run it again to go on after an interruption. "
        "It keeps the batch's id in FILE.reins, needs only HTTP, and never replaces a file that it did not write."
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "file", type=Path, metavar="FILE", help="one request on each line, in OpenAI's batch format"
        )
        parser.add_argument("--url", help=f"the server (default: REINS_URL, or {DEFAULT_URL})")
        parser.add_argument("--output", type=Path, metavar="FILE", help="for the results (default: NAME.output.jsonl)")
        parser.add_argument("--errors", type=Path, metavar="FILE", help="for failed lines (default: NAME.errors.jsonl)")
        parser.add_argument("--endpoint", help="such as /v1/embeddings (default: the first line's `url`)")
        parser.add_argument("--window", default="24h", metavar="TIME", help="how long it may take (default: 24h)")
        parser.add_argument("--again", action="store_true", help="start a new batch, and replace any earlier results")

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            asyncio.run(self._run(options))
        except OSError as error:
            raise CommandError(f"{error.filename}: {error.strerror}.") from None
        except KeyboardInterrupt:
            self.stderr.write("Interrupted. A batch that has started keeps running. Run this again to go on.")
            raise

    async def _run(self, options: dict[str, Any]) -> None:
        file, progress = options["file"], Progress(options["file"], options["again"])
        paths = {
            "output_file_id": options["output"] or file.with_suffix(".output.jsonl"),
            "error_file_id": options["errors"] or file.with_suffix(".errors.jsonl"),
        }
        _check_paths(file, list(paths.values()), may_replace=options["again"] or "file" in progress.known)
        timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=600)
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {_key()}"}, timeout=timeout) as http:
            client = BatchClient(http, options["url"] or os.environ.get("REINS_URL") or DEFAULT_URL)
            endpoint = options["endpoint"] or _first_url(file)
            batch_id = await client.submit(file, progress, endpoint=endpoint, completion_window=options["window"])
            self.stderr.write(batch_id, style_func=str)
            batch = await client.follow(batch_id)
            if batch["status"] == "failed":
                progress.path.unlink()  # so that the mended file is simply run
                raise CommandError("\n".join([f"{file} cannot be run.", *_faults(batch)]))
            for name, path in paths.items():
                if not batch[name]:
                    path.unlink(missing_ok=True)  # it would be from an earlier batch
                elif not (progress.known.get(name) == str(path) and path.exists()):
                    await client.download(batch[name], path)
                    progress.note(**{name: str(path)})
        self._report(batch, *paths.values())

    def _report(self, batch: dict[str, Any], output: Path, errors: Path) -> None:
        counts = batch["request_counts"]
        if counts["completed"]:
            self.stdout.write(
                f"{counts['completed']} of {counts['total']} lines completed. Their results are in {output}"
            )
        if counts["failed"]:
            ending = "" if batch["status"] == "completed" else f", and the batch is {batch['status']}"
            summary = f"{counts['failed']} of {counts['total']} lines failed{ending}. Their errors are in {errors}"
            raise CommandError("\n".join([summary, *_faults(batch)]))


def _check_paths(file: Path, results: list[Path], may_replace: bool) -> None:
    if len({path.resolve() for path in (file, *results)}) < 3:
        raise CommandError("FILE, --output and --errors must be three different files.")
    for path in results:
        if path.exists() and not may_replace:
            raise CommandError(f"{path} exists. Name another file, or use --again to replace it.")
        if not os.access(path.parent, os.W_OK):
            raise CommandError(f"Cannot write to the folder of {path}.")


def _key() -> str:
    """The API key to use. A server on this machine may have left its first key in the data folder."""
    key = os.environ.get("REINS_API_KEY", "").strip()
    with suppress(OSError):
        found = re.search("REINS_API_KEY=(.+)", (settings.REINS_DATA_DIR / "credentials.env").read_text())
        key = key or (found[1] if found else "")
    if not (key.isascii() and key.isprintable() and key):
        raise CommandError("Set REINS_API_KEY to your API key.")
    return key


def _first_url(file: Path) -> str:
    """The route that the file's first line names. If that line cannot be read, the server says what is wrong."""
    with file.open(encoding="utf-8-sig") as lines, suppress(ValueError, LookupError, TypeError, RecursionError):
        while line := lines.readline(limits.BODY_BYTES):
            if line.strip():
                return str(json.loads(line)["url"])
    return "/v1/chat/completions"


def _faults(batch: dict[str, Any]) -> list[str]:
    return [each["message"] for each in (batch["errors"] or {"data": []})["data"]]
