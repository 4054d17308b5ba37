"""The routes with which a trainer pauses a model, gives it new weights, and takes its memory.

They are vLLM's, which have their fields in the query, and SGLang's for weights on disk. Each takes either form.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from django.http import HttpResponseBase, JsonResponse
from pydantic import Field, TypeAdapter, ValidationError
from rest_framework.response import Response

from inference.interface.control import OWN_VERSION, SLEEP
from requests_app.api.aborts import NoteBody, VersionName
from requests_app.api.base import ApiView
from requests_app.api.control import converging
from requests_app.api.control.adapters import FilePath
from requests_app.api.schemas import BOOLEAN, TEXT, literal, obj, operation
from requests_app.api.validation import ShortText
from requests_app.auth.callers import Actor
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.core.writer import write_urgent
from requests_app.lifecycle.controls import engines_of
from requests_app.models import ModelControl, Process, WeightVersion
from requests_app.operations import controls

MODEL, NOTED = {"model": TEXT}, {"note": "after step 100"}
_PARSERS: dict[str, TypeAdapter[Any]] = {
    "level": TypeAdapter(int),
    **dict.fromkeys(
        ("clear_cache", "wait_for_inflight_requests", "reset_running_requests", "reset_external", "flush_cache"),
        TypeAdapter(bool),
    ),
}


class ModelBody(NoteBody):
    model: ShortText = ""


class PauseModelBody(ModelBody):
    mode: controls.Mode | None = Field(None, description="What becomes of live requests. The default is `abort`.")
    clear_cache: bool = True
    wait_for_inflight_requests: bool = Field(False, description="vLLM's older name for the mode `wait`.")


class SleepBody(ModelBody):
    level: int = Field(1, ge=0, le=2)
    mode: controls.Mode = "abort"


class WakeBody(ModelBody):
    tags: Any = Field(None, description="Whatever it names, all of the model wakes.")


class ResetBody(ModelBody):
    reset_running_requests: bool = Field(True, description="Running requests always compute their tokens again.")
    reset_external: bool = False


class UpdateBody(ModelBody):
    model_path: FilePath
    weight_version: VersionName | None = None
    flush_cache: bool | None = Field(None, description="By default true, unless a pause has `clear_cache=false`.")
    load_format: Literal["auto", "safetensors"] = "auto"


B = TypeVar("B", bound=ModelBody)


def _read(view: ApiView, kind: type[B]) -> B:
    fields: dict[str, Any] = {}
    for name, values in view._http.GET.lists():
        if len(values) > 1 and name != "tags":
            raise invalid(name, "may be given only once")
        try:
            fields[name] = _PARSERS[name].validate_strings(values[0]) if name in _PARSERS else values[0]
        except ValidationError:
            raise invalid(name, f"cannot be {quoted(values[0])}") from None
    body = view.read_body(empty={})
    return kind.read(fields | body if isinstance(body, dict) else body)


def begin_update(model: str, path: str, name: str, flushes: bool | None, actor: Actor) -> WeightVersion:
    found = converging.own_model(model)
    converging.require_engine(found.name)
    keeps_cache = None if flushes is None else not flushes
    return write_urgent(controls.update_weights, found.name, found.revision_id, path, name, keeps_cache, actor)


def version_of(model: str) -> str:
    """A version is for one revision. While no engine has loaded the model, the last that did tells which."""
    loaded = Process.objects.engines().filter(model=model, revision__isnull=False).only("revision")
    revisions = [each.revision_id for each in loaded.living() or loaded.order_by("-pk")[:1]]
    served = WeightVersion.objects.filter(model=model, ended_at=None, revision__in=revisions).served()
    return served.values_list("name", flat=True).first() or OWN_VERSION


class _ChangeView(converging.ConvergingView):
    async def change(self, kind: type[B], write: Callable[[str, B, Actor], ModelControl]) -> ModelControl:
        def begin() -> ModelControl:
            body = _read(self, kind)
            return write_urgent(write, converging.own_model(body.model).name, body, self.caller.as_actor(body.note))

        return await converging.reached((await self.begin("pause", begin)).model)


class PauseView(_ChangeView):
    @operation("pause_model", "Pause a model", obj(status=literal("paused")), PauseModelBody, {"mode": "keep"})
    async def post(self, request: Any) -> HttpResponseBase:
        def pause(model: str, body: PauseModelBody, actor: Actor) -> ModelControl:
            mode: Any = body.mode or ("wait" if body.wait_for_inflight_requests else "abort")
            return controls.pause(model, mode, not body.clear_cache, actor)

        if not (control := await self.change(PauseModelBody, pause)).is_paused:
            raise ApiError("conflict", f"{control.model} was resumed before its pause had taken effect.")
        return JsonResponse({"status": "paused"})


class ResumeView(_ChangeView):
    @operation("resume_model", "Resume a model", obj(status=literal("resumed")), ModelBody, NOTED)
    async def post(self, request: Any) -> HttpResponseBase:
        await self.change(ModelBody, lambda model, body, actor: controls.resume(model, actor))
        return JsonResponse({"status": "resumed"})


class SleepView(_ChangeView):
    @operation("sleep", "Free a model's memory", obj(status=literal("sleeping")), SleepBody, {"level": 1})
    async def post(self, request: Any) -> HttpResponseBase:
        control = await self.change(
            SleepBody, lambda model, body, actor: controls.sleep(model, body.mode, body.level, actor)
        )
        if control.sleep_level is None:
            raise ApiError("conflict", f"{control.model} was woken before it had gone to sleep.")
        await converging.require_no_failure(control.model, SLEEP, "free its memory, and is only paused")
        return JsonResponse({"status": "sleeping"})


class WakeView(_ChangeView):
    @operation("wake_up", "Wake a model", obj(status=literal("awake")), WakeBody, NOTED)
    async def post(self, request: Any) -> HttpResponseBase:
        control = await self.change(WakeBody, lambda model, body, actor: controls.wake(model, actor))
        await converging.require_no_failure(control.model, SLEEP, "wake. Free its device's memory, and ask again")
        return JsonResponse({"status": "awake"})


class ResetView(_ChangeView):
    @operation("reset_prefix_cache", "Clear a model's prefix cache", obj(success=BOOLEAN), ResetBody, NOTED)
    async def post(self, request: Any) -> HttpResponseBase:
        await self.change(ResetBody, lambda model, body, actor: controls.reset_cache(model, actor))
        return JsonResponse({"success": True})


class UpdateView(converging.ConvergingView):
    @operation(
        "update_weights_from_disk",
        "Replace a model's weights",
        obj(success=BOOLEAN, message=TEXT, weight_version=TEXT),
        UpdateBody,
        {"model_path": "/checkpoints/step-100", "weight_version": "100"},
    )
    async def post(self, request: Any) -> HttpResponseBase:
        version = await converging.decided(await self.begin("change_weights", self._update), "model_path")
        await converging.reached(version.model)
        await converging.require_no_failure(version.model, version.key, "load them, and serves nothing")
        message = f"Every engine of {version.model} has the version {version.name}."
        return JsonResponse({"success": True, "message": message, "weight_version": version.name})

    def _update(self) -> WeightVersion:
        body = _read(self, UpdateBody)
        actor = self.caller.as_actor(body.note)
        return begin_update(body.model, body.model_path, body.weight_version or "", body.flush_cache, actor)


class _StateView(ApiView):
    def model(self) -> str:
        self.caller.require("view_engine")
        return converging.own_model(_read(self, ModelBody).model).name


class IsPausedView(_StateView):
    @operation("is_paused", "Say whether a model is paused", obj(is_paused=BOOLEAN), query=MODEL)
    def get(self, request: Any) -> Response:
        return Response({"is_paused": ModelControl.objects.filter(model=self.model(), is_paused=True).exists()})


class IsSleepingView(_StateView):
    @operation("is_sleeping", "Say whether a model is asleep", obj(is_sleeping=BOOLEAN), query=MODEL)
    def get(self, request: Any) -> Response:
        asked = ModelControl.objects.filter(model=(model := self.model()), sleep_level__isnull=False)
        return Response(
            {"is_sleeping": asked.exists() or engines_of(model).filter(halt=Process.Halt.SLEEPING).exists()}
        )


class WeightInfoView(_StateView):
    @operation("weight_info", "Name the version of a model's weights", obj(weight_version=TEXT), query=MODEL)
    def get(self, request: Any) -> Response:
        return Response({"weight_version": version_of(self.model())})
