"""vLLM's /v1/load_lora_adapter and /v1/unload_lora_adapter."""

from typing import Annotated, Any

from django.http import HttpResponseBase, JsonResponse
from rest_framework.response import Response

from requests_app.api.aborts import PRINTABLE, Name, NoteBody
from requests_app.api.base import ApiView
from requests_app.api.control import converging
from requests_app.api.schemas import INTEGER, TEXT, obj, operation
from requests_app.api.validation import Length, ShortText
from requests_app.auth.callers import Actor
from requests_app.core import limits
from requests_app.core.writer import write_urgent
from requests_app.models import Adapter
from requests_app.operations import adapters

FilePath = Annotated[str, Length(limits.PATH_LENGTH, least=1), PRINTABLE]


class LoadBody(NoteBody):
    lora_name: Name
    lora_path: FilePath
    load_inplace: bool = False
    model: ShortText = ""


class UnloadBody(NoteBody):
    lora_name: Name
    lora_int_id: int | None = None  # vLLM's clients may send it. The name is enough


def begin_load(name: str, path: str, model: str, replaces: bool, actor: Actor) -> Adapter:
    """With no `model`, an adapter that replaces another gets that one's base."""
    earlier = Adapter.objects.served().filter(name=name).first()
    base = converging.own_model(model or (earlier.model if earlier else None))
    converging.require_engine(base.name)
    return write_urgent(adapters.load, name, path, base.name, replaces, actor)


class LoadView(converging.ConvergingView):
    @operation(
        "load_lora_adapter",
        "Load a LoRA adapter",
        obj(lora_name=TEXT, model=TEXT, fingerprint=TEXT),
        LoadBody,
        {"lora_name": "NAME", "lora_path": "/adapters/NAME"},
    )
    async def post(self, request: Any) -> HttpResponseBase:
        adapter = await converging.decided(await self.begin("change_adapter", self._load), "lora_path")
        return JsonResponse({"lora_name": adapter.name, "model": adapter.model, "fingerprint": adapter.fingerprint})

    def _load(self) -> Adapter:
        body = LoadBody.read(self.read_body())
        return begin_load(
            body.lora_name, body.lora_path, body.model, body.load_inplace, self.caller.as_actor(body.note)
        )


class UnloadView(ApiView):
    @operation(
        "unload_lora_adapter",
        "Unload a LoRA adapter",
        obj(lora_name=TEXT, finishing=INTEGER),
        UnloadBody,
        {"lora_name": "NAME"},
    )
    def post(self, request: Any) -> Response:
        self.caller.require("change_adapter")
        body = UnloadBody.read(self.read_body())
        finishing = write_urgent(adapters.unload, body.lora_name, self.caller.as_actor(body.note))
        return Response({"lora_name": body.lora_name, "finishing": finishing})
