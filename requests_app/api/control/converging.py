"""What the routes share that change a model, and that answer once all of its engines have followed."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from requests_app.admission import catalog
from requests_app.api.base import ApiView
from requests_app.core import threads
from requests_app.core.errors import ApiError
from requests_app.lifecycle import controls
from requests_app.models import ModelControl
from requests_app.models.controls import Load

T = TypeVar("T")
FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.003, 0.1


class ConvergingView(ApiView):
    """A client that leaves stops waiting, and its change goes on."""

    ends_with_client = True

    async def begin(self, permission: str, change: Callable[[], T]) -> T:
        def run() -> T:
            self.caller = self._authenticate(self._http)
            self.caller.require(permission)
            return change()

        return await threads.aborts.run(run)


def own_model(name: str | None) -> catalog.ServedModel:
    """A model that generates on Reins' own engines."""
    model = catalog.resolve(name or None)
    model.require_task("generate")
    if model.base:
        raise ApiError("invalid_value", f"{model.name} is an adapter. Name its base model, {model.base}.", "model")
    if model.card.forwards or controls.engines_of(model.name).filter(device="upstream").exists():
        raise ApiError("unsupported_feature", f"{model.name} runs on another server. Send this call there.", "model")
    return model


def require_engine(model: str) -> None:
    if not controls.engines_of(model).exists():
        raise ApiError("model_unavailable", f"No engine of {model} is running, so none can load that.", "model")


async def reached(model: str) -> ModelControl:
    """Waits until no pause waits for requests any more, and every living engine has reached the control as it was."""
    wanted: ModelControl | None = None

    def look() -> ModelControl | None:
        nonlocal wanted
        if not (wanted and wanted.last_to_finish is None):
            wanted = ModelControl.objects.get(model=model)
        is_waiting = wanted.last_to_finish is not None and controls.engines_of(model).exists()
        return None if is_waiting or controls.lagging(wanted).exists() else wanted

    return await _until(look)


async def decided(load: Load, param: str) -> Load:
    """Waits until the load is served, and raises if it is refused."""

    def look() -> Load | None:
        found = type(load).objects.get(pk=load.pk)
        if found.state == Load.State.LOADING and not controls.engines_of(load.model).exists():
            raise ApiError("model_unavailable", f"The engines of {load.model} have stopped. The next one will load it.")
        return None if found.state == Load.State.LOADING else found

    if (found := await _until(look)).state == Load.State.REFUSED:
        raise ApiError("invalid_value", f"Cannot load {found.path or found.model}: {found.error}.", param)
    return found


async def require_no_failure(model: str, key: str, action: str) -> None:
    def read() -> list[Any]:
        return list(controls.engines_of(model).values_list("public_id", "outcomes"))

    for engine, outcomes in await threads.reading.run(read):
        if cause := (outcomes or {}).get(key):
            raise ApiError("engine_error", f"{engine} could not {action}: {cause}.")


async def _until(look: Callable[[], T | None]) -> T:
    seconds = FIRST_POLL_SECONDS
    while (found := await threads.reading.run(look)) is None:
        await asyncio.sleep(seconds)
        seconds = min(1.1 * seconds, LONGEST_POLL_SECONDS)
    return found
