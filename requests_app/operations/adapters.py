"""Loading and unloading LoRA adapters. These only store what is wanted, and `worker/controller.py` follows it."""

from django.db import transaction

from requests_app.auth.callers import Actor
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.lifecycle import adapters, controls
from requests_app.models import Adapter, Request
from requests_app.operations import audit


@transaction.atomic(savepoint=False)
def load(name: str, path: str, model: str, replaces: bool, actor: Actor) -> Adapter:
    """The row is loading. It is served once every engine of the model has it, and refused if one cannot load it."""
    adapters.lock()
    with controls.changing(model) as control:
        Adapter.objects.filter(name=name).refuse_overdue()
        same = Adapter.objects.filter(name=name, ended_at=None)
        if adapters.is_a_models_name(name):
            raise invalid("lora_name", f"is {quoted(name)}, which is the name of a model. Choose another")
        if same.loading().exists():
            raise ApiError("conflict", f"{name} is being loaded already. Wait for that, or unload it.", "lora_name")
        if other := same.exclude(model=model).first():
            raise invalid("lora_name", f"is {quoted(name)}, which is an adapter of {other.model}. Unload that first")
        if same.exists() and not replaces:
            raise invalid("lora_name", f"is {quoted(name)}, which is loaded already. To replace it, set `load_inplace`")
        if control.sleep_level:
            raise ApiError("conflict", f"{model} is asleep. Wake it first.", "model")
        result = {"model": model, "path": path, "replaces": same.exists()}
        audit.record(actor, audit.Action.ADAPTER_LOAD, {"adapter": name}, result)
        return Adapter.objects.create(name=name, model=model, path=path, state=Adapter.State.LOADING)


@transaction.atomic(savepoint=False)
def unload(name: str, actor: Actor) -> int:
    """Refuses new calls for the name, and ends a load of it. Returns how many live requests will still finish."""
    adapters.lock()
    same = Adapter.objects.filter(name=name, ended_at=None)
    if not (found := same.first()):
        raise ApiError("model_not_found", f"There is no adapter {quoted(name)}.", "lora_name")
    with controls.changing(found.model):
        live = Request.objects.with_adapters().filter(adapter__name=name).count()
        same.retire()
        same.refuse("an operator has unloaded it meanwhile")
        audit.record(actor, audit.Action.ADAPTER_UNLOAD, {"adapter": name}, {"model": found.model, "finishing": live})
    return live
