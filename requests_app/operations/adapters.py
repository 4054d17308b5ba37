"""Loading and unloading LoRA adapters. These only store what is wanted: see `worker/adapters.py` for the engines' part."""

from django.db import transaction
from django.db.models.functions import Now

from requests_app.auth.callers import Actor
from requests_app.core import database, notices
from requests_app.core.errors import ApiError, invalid, quoted
from requests_app.lifecycle import adapters
from requests_app.models import Adapter, Process, Request
from requests_app.operations import audit
from requests_app.reporting.models import model_states


@transaction.atomic(savepoint=False)
def load(name: str, path: str, base: str, replaces: bool, actor: Actor) -> Adapter:
    """The row is loading. It is served once every engine of `base` has it, and refused if one cannot load it."""
    adapters.lock()
    adapters.refuse_overdue()
    models = {model: own for model, own in model_states().items() if not own.base}
    if name in models or any(name in (own.aliases or ()) for own in models.values()):
        raise invalid("lora_name", f"is {quoted(name)}, which is the name of a model. Choose another")
    same = Adapter.objects.filter(name=name, ended_at=None)
    if same.loading().exists():
        raise ApiError("conflict", f"{name} is being loaded already. Wait for that, or unload it.", "lora_name")
    if same.exists() and not replaces:
        raise invalid("lora_name", f"is {quoted(name)}, which is loaded already. To replace it, set `load_inplace`")
    if Process.objects.engines().living().filter(model=base, device="upstream").exists():
        raise ApiError("unsupported_feature", f"{base} runs on another server. Load the adapter there.", "model")
    result = {"model": base, "path": path, "replaces": same.exists()}
    adapter = Adapter.objects.create(name=name, base=base, path=path, state=Adapter.State.LOADING)
    audit.record(actor, audit.Action.ADAPTER_LOAD, {"adapter": name}, result)
    notices.send_on_commit(notices.ENGINES, {"type": "adapters", "model": base})
    return adapter


@transaction.atomic(savepoint=False)
def unload(name: str, actor: Actor) -> int:
    """Refuses new calls for the name, and ends a load of it. Returns how many live requests will still finish."""
    adapters.lock()
    same = Adapter.objects.filter(name=name, ended_at=None)
    if not (rows := list(same)):
        raise ApiError("model_not_found", f"There is no adapter {quoted(name)}.", "lora_name")
    same.retire()
    same.refuse("an operator has unloaded it meanwhile")
    live = Request.objects.with_adapters().filter(adapter__in=rows).count()
    audit.record(actor, audit.Action.ADAPTER_UNLOAD, {"adapter": name}, {"model": rows[0].base, "finishing": live})
    return live
