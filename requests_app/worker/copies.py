"""Gets this machine its own copies of adapters and of new weights, on threads, and deletes those that are done with."""

import math
import shutil
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from django.conf import settings

from inference.interface.errors import cause_of
from inference.models import adapter_files, weight_files
from requests_app.core import database, supervision
from requests_app.lifecycle import adapters, controls
from requests_app.models import Adapter, Process, Request, WeightVersion
from requests_app.models.controls import Load
from requests_app.worker import loading

RETRY_SECONDS = 10
ADAPTERS: Path = settings.REINS_DATA_DIR / "adapters"
WEIGHTS: Path = settings.REINS_DATA_DIR / "weights"


class Copies:
    """`folders` and `errors` go by the key of the load. One that is in neither is still being copied."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.folders: dict[str, Path | None] = {}  # None for the engine's own weights
        self.errors: dict[str, str] = {}
        self._wake, self._threads = wake, ThreadPoolExecutor(3, "copying")
        self._copying: dict[str, Future[str]] = {}
        self._retry_at: dict[str, float] = {}
        self._discard_at = math.inf  # when the copies that were too new to delete no longer are

    def review(self, loads: Collection[Load]) -> None:
        if time.monotonic() > self._discard_at:
            self.discard_unused()
            self._discard_at = math.inf
        keys = {load.key for load in loads}
        for known in self.folders, self.errors, self._copying, self._retry_at:
            for key in known.keys() - keys:
                del known[key]
        for load in loads:
            if load.key in self._copying:
                self._finish(load)
            elif load.key not in self.folders and time.monotonic() >= self._retry_at.get(load.key, 0):
                self._start(load)

    def discard_unused(self) -> None:
        """The folders are listed first, since a load's row is committed before any copy of it is made."""
        self._discard_at = time.monotonic() + adapter_files.SPARED_SECONDS + 1
        copies = [each for each in WEIGHTS.glob("*") if each.is_dir()]
        kept = set(WeightVersion.objects.filter(ended_at=None).values_list("folder", flat=True)) if copies else ()
        for folder in (each for each in copies if each.stem not in kept):
            self._threads.submit(shutil.rmtree, folder, ignore_errors=True)
        if ADAPTERS.is_dir():
            in_use = Adapter.objects.filter(pk__in=Request.objects.with_adapters().values("adapter"))
            wanted = Adapter.objects.filter(ended_at=None) | in_use
            adapter_files.discard_others(ADAPTERS, set(wanted.values_list("fingerprint", flat=True)))

    def _start(self, load: Load) -> None:
        if not load.path:
            self.folders[load.key] = None
        elif load.fingerprint and (folder := _folder_of(load, load.fingerprint)).is_dir():
            self.folders[load.key] = folder
        else:
            self._copying[load.key] = self._threads.submit(_copy, load)
            self._copying[load.key].add_done_callback(lambda _: self._wake())

    def _finish(self, load: Load) -> None:
        if not (copying := self._copying[load.key]).done():
            return
        if error := copying.exception():
            self.errors[load.key] = cause_of(error)  # type: ignore[arg-type]
        elif controls.note_fingerprint(load, copying.result()):
            self.folders[load.key] = _folder_of(load, copying.result())
            self.errors.pop(load.key, None)
        else:
            self.errors[load.key] = "its files differ from those that another engine has read there"
        self._retry_at[load.key] = time.monotonic() + RETRY_SECONDS
        del self._copying[load.key]


def copy_flagged(engine: Process, flags: Collection[tuple[str, str]]) -> dict[str, Path]:
    """The copy of each adapter that `--lora` names. A restart takes the earlier copy, whatever the folder has now."""
    if not flags:
        return {}
    # The processes of a config file's engine share one row, and the first may hand over without ever being ready.
    has_published = Process.objects.filter(pk=engine.pk, loras__isnull=False).exists
    folders, is_restart = {}, supervision.is_restart() or database.retry_until_available(has_published)
    for name, path in flags:
        given = database.retry_until_available(partial(adapters.given_before, engine.model, name, path))
        if given and (is_restart or not Path(path).expanduser().exists()):
            if given.state != Adapter.State.SERVED:
                continue
            if (copy := _folder_of(given, given.fingerprint or "")).is_dir():
                folders[name] = copy
                continue
        with loading.refusing_adapter(f"{name} from {path}"):
            folders[name] = adapter_files.keep(path, ADAPTERS)
    return folders


def _folder_of(load: Load, fingerprint: str) -> Path:
    return WEIGHTS / load.folder if isinstance(load, WeightVersion) else ADAPTERS / fingerprint


def _copy(load: Load) -> str:
    """Returns the fingerprint."""
    if isinstance(load, WeightVersion):
        return weight_files.keep(load.path, WEIGHTS / load.folder, load.fingerprint)
    return adapter_files.keep(load.path, ADAPTERS, load.fingerprint).name
