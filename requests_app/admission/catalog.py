"""Which models are served, and how a web process gets their cards and tokenizers without the weights.

Each engine has its own card, because engines with the same weights may have other flags or versions. A call is
admitted by the cards of the engines that are alive.
"""

import json
import logging
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache
from typing import NamedTuple

from django.db.models import BooleanField, ExpressionWrapper, Q
from pydantic import TypeAdapter
from tokenizers import Tokenizer

from inference.interface.card import GENERATE, IMAGES, Limits, ModelCard
from inference.interface.features import REFUSALS, features_used
from inference.interface.params import SamplingParams
from inference.text.inputs import InputEncoder
from inference.text.prompts import PromptEncoder
from requests_app.auth.callers import Caller
from requests_app.core.database import CompiledQuery
from requests_app.core.errors import ApiError, first_line, quoted
from requests_app.core.shared_reads import shared
from requests_app.lifecycle.housekeeping import LoadError, no_engine
from requests_app.models import Adapter, ModelRevision, Process
from requests_app.models.processes import LIVING, SCRIPT_MARK

DEFAULT_ALIAS = "default"
LATEST = ":latest"  # To Ollama's tools, a name means the same with this tag and without it.
_CARD = TypeAdapter(ModelCard)
_ROUTES = {"generate": "/v1/chat/completions or /v1/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    name: str
    revision_id: int
    created_at: datetime
    weights: str
    card: ModelCard  # it has the longest context of any engine, and the features of all
    engines: list[Limits]
    tokenizing: PromptEncoder | None  # None if texts are forwarded as they are
    adapter: int | None = None  # the primary key, if it is a LoRA adapter
    base: str | None = None  # the model that it adapts

    def with_adapter(self, adapter: Adapter) -> "ServedModel":
        weights = f"{self.weights}, adapter {(adapter.fingerprint or '')[:12]}"
        own = {"name": adapter.name, "created_at": adapter.created_at, "weights": weights, "adapter": adapter.pk}
        return replace(self, base=self.name, **own)  # type: ignore[arg-type]

    @property
    def encoder(self) -> PromptEncoder:
        if self.tokenizing is None:
            message = f"{self.name} is forwarded to another server, so Reins has no tokenizer for it."
            raise ApiError("unsupported_feature", message, "model")
        return self.tokenizing

    def require_task(self, task: str) -> None:
        if task not in self.card.tasks:
            message = f"{self.name} cannot {task}. Call it through {_ROUTES[self.card.tasks[0]]}."
            raise ApiError("unsupported_feature", message, "model")

    def needs(self, params: SamplingParams, prompts: list[list[int]], has_images: bool = False) -> Limits:
        """What an engine must offer, so that it cuts no output short that another would finish."""
        names, longest = features_used(params), max(map(len, prompts))
        for field_name, cause in (REFUSALS[name] for name in names if name not in self.card.features):
            message = f"`{field_name}` is not supported here, because this model's upstream {cause}."
            raise ApiError("unsupported_feature", message, field_name)
        names += [IMAGES] * has_images
        features = Limits.of(0, names).features
        context = max((engine.context for engine in self.engines if engine.has_features(features)), default=0)
        if longest >= context:
            message = f"No engine of this model has both {', '.join(names)} and room for a prompt of {longest} tokens."
            raise ApiError("unsupported_feature", message)
        if params.max_tokens is not None:
            context = min(context, longest + max(1, params.max_tokens))
        return Limits(context, features)


def served() -> list[ServedModel]:
    """The models for which a call would be admitted now."""
    engines, models = _recent_engines(), []
    for name in sorted({engine.model for engine in engines}):
        with suppress(ApiError):
            models.append(_current(name, engines))
    bases = {model.name: model for model in models}
    return models + [bases[each.model].with_adapter(each) for each in _adapters().values() if each.model in bases]


def resolve(name: str | None, task: str = GENERATE) -> ServedModel:
    """`name` may be an alias. None stands for the only model that can do the task, or for the one called `default`."""
    return shared(_resolve, name, task)


def _resolve(name: str | None, task: str) -> ServedModel:
    engines = _recent_engines()
    name = _only_name(engines, task) if name is None else _unaliased(name, engines)
    names = sorted({engine.model for engine in engines})
    if name in names:
        return _current(name, engines)
    if adapter := _adapters().get(name):
        return _resolve(adapter.model, task).with_adapter(adapter)
    if (
        SCRIPT_MARK not in name
        and ModelRevision.objects.filter(name=name).exists()
        and not Process.objects.is_removed(name)
    ):
        raise no_engine(name)
    known = ", ".join(names + [each.name for each in _adapters().values() if each.model in names]) or "none"
    raise ApiError("model_not_found", f"There is no model {quoted(name)}. The models served are: {known}.", "model")


def fallbacks_of(name: str | None, task: str) -> tuple[str, list[str]] | None:
    """If the model that a call names has fallbacks: its own name, and theirs."""
    return shared(_fallbacks_of, name, task)


def _fallbacks_of(name: str | None, task: str) -> tuple[str, list[str]] | None:
    engines = _recent_engines()
    if not any(engine.fallbacks for engine in engines):
        return None
    name = _only_name(engines, task) if name is None else _unaliased(name, engines)
    newest = max((each for each in engines if each.model == name), key=lambda e: (e.living, e.pk), default=None)
    return (name, newest.fallbacks) if newest and newest.fallbacks else None


def answering() -> set[str]:
    """The models that have an engine which would take a request now, or once it has loaded."""
    return shared(_answering)


def can_answer(name: str) -> bool:
    return name in answering()


def _answering() -> set[str]:
    states = Process.State.READY, Process.State.UNLOADED, Process.State.LOADING
    able = (each for each in _recent_engines() if each.living and not (each.unable_since or each.pause))
    return {engine.model for engine in able if engine.state in states}


def is_allowed(caller: Caller, model: str) -> bool:
    """Whether the caller's key and team may both call the model. Their lists may have its name or an alias."""
    lists = [each.models for each in caller.limited if each.models is not None and model not in each.models]
    engines = _recent_engines() if lists else []
    return all(any(_unaliased(name, engines) == model for name in names) for names in lists)


def require_allowed(caller: Caller, model: str) -> None:
    if not is_allowed(caller, model):
        message = f"This key may not call {model}. /v1/models lists the models that it may call."
        raise ApiError("permission_denied", message, "model")


class _Engine(NamedTuple):
    pk: int
    model: str
    living: bool
    state: str
    revision_id: int
    published_at: datetime | None  # None until it has loaded
    aliases: list[str] | None
    error: str | None
    fallbacks: list[str] | None
    unable_since: datetime | None
    pause: int | None


class _Source(NamedTuple):
    """All that a ServedModel is built from. It changes whenever an engine starts or goes away."""

    published_at: datetime
    revision_id: int
    engines: tuple[int, ...]


@dataclass
class _Cached:
    """Each model has its own lock, so that loading its tokenizer keeps no call to another model waiting."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    source: _Source | None = None
    model: ServedModel | None = None  # None if the source cannot be read


_cache: dict[str, _Cached] = {}
_only_model: str | None = None


def restrict_to(model: str) -> None:
    """From now on, this process serves a script's own model and no other. Other processes never serve that one."""
    global _only_model
    _only_model = model


def _recent_engines() -> list[_Engine]:
    return shared(_read_engines)


def _adapters() -> dict[str, Adapter]:
    return shared(_read_adapters)


def _read_adapters() -> dict[str, Adapter]:
    served = (Adapter.from_db(None, (), row) for row in _adapters_query().run())
    return {each.name: each for each in served if _is_served_here(each.model)}


@cache
def _adapters_query() -> CompiledQuery:
    served = Adapter.objects.filter(ended_at=None).served().order_by("name")
    return CompiledQuery(served.values_list(*(each.attname for each in Adapter._meta.concrete_fields)))


def _is_served_here(model: str) -> bool:
    return model == _only_model if _only_model else SCRIPT_MARK not in model


def _read_engines() -> list[_Engine]:
    engines = (_Engine(*row) for row in _recent_engines_query().run())
    return [each for each in engines if _is_served_here(each.model)]


@cache
def _recent_engines_query() -> CompiledQuery:
    living = ExpressionWrapper(LIVING, BooleanField())
    # An engine that stopped before it had loaded has served nothing. One from a config file is about to come back.
    counts = Q(stopped_at=None) | Q(revision__isnull=False) | Q(aliases__isnull=False)
    columns = "pk", "model", living, "state", "revision", "revision__published_at", "aliases", "error"
    for_fallbacks = "fallbacks", "unable_since", "pause"
    return CompiledQuery(Process.objects.engines().recent().filter(counts).values_list(*columns, *for_fallbacks))


def _unaliased(name: str, engines: list[_Engine]) -> str:
    """A name may have moved since an engine stopped, so living engines come first, and then newer ones."""
    bare = name.removesuffix(LATEST)
    for own in name, (name + LATEST if name == bare else bare):
        if named := [each for each in engines if own == each.model or own in (each.aliases or ())]:
            return max(named, key=lambda each: (each.living, own == each.model, each.pk)).model
        if name != bare and own in _adapters():
            return own
    return name


def _may_do(name: str, task: str, engines: list[_Engine]) -> bool:
    """A model whose card is not known may, so that its failure never sends a call to another."""
    try:
        return task in _current(name, engines).card.tasks
    except ApiError:
        return True


def _only_name(engines: list[_Engine], task: str) -> str:
    names = sorted({engine.model for engine in engines if engine.living} or {engine.model for engine in engines})
    if not names:
        raise ApiError("model_unavailable", "No engine is running. Start one with `reins engine`.", "model")
    if len(names) > 1:
        names = [name for name in names if _may_do(name, task, engines)] or names
    if (default := _unaliased(DEFAULT_ALIAS, engines)) in names:
        return default
    if len(names) > 1:
        raise ApiError("missing_field", f"`model` is required, as several are served: {', '.join(names)}.", "model")
    return names[0]


def _current(name: str, engines: list[_Engine]) -> ServedModel:
    source, cached = _choose(name, engines), _cache.setdefault(name, _Cached())
    with cached.lock:
        if cached.source != source:
            cached.model, cached.source = _load(name, source), source
        if cached.model:
            return cached.model
    message = f"The stored card or tokenizer of {name} cannot be read. Restart its engine, which stores them again."
    raise ApiError("model_unavailable", message, "model")


def _choose(name: str, engines: list[_Engine]) -> _Source:
    """The newest revision that living engines have loaded. While there are none, those that were last seen count."""
    own = [engine for engine in engines if engine.model == name]
    latest = [engine for engine in own if engine.living] or [max(own)]
    if all(engine.state == Process.State.FAILED for engine in latest):
        raise LoadError(name, latest[0].error or "")
    loaded = [engine for engine in own if engine.published_at and engine.state != Process.State.FAILED]
    living = [engine for engine in loaded if engine.living]
    chosen = [engine for engine in living if engine.state != Process.State.STOPPING] or living or loaded
    if chosen:
        published_at, revision = max((each.published_at, each.revision_id) for each in chosen if each.published_at)
        return _Source(published_at, revision, tuple(sorted(e.pk for e in chosen if e.revision_id == revision)))
    earlier = Process.objects.filter(revision__name=name).order_by("-beat_at")
    if last := earlier.values_list("revision__published_at", "revision", "pk").first():
        return _Source(last[0], last[1], (last[2],))
    raise ApiError("model_unavailable", f"{name} is being loaded for the first time. Try again shortly.", "model")


def _load(name: str, source: _Source) -> ServedModel | None:
    revision = ModelRevision.objects.get(pk=source.revision_id)
    engines = Process.objects.filter(pk__in=source.engines).order_by("-pk").values_list("public_id", "card", "weights")
    cards = []
    for engine, text, weights in engines:
        try:
            cards.append((_CARD.validate_python(json.loads(text or "")), weights))
        except ValueError as error:
            log.error("The card of %s, which serves %s, cannot be read: %s", engine, name, first_line(error))
    if not cards:
        return None
    # The template and the defaults are those of the newest engine that has a template.
    card, weights = next((each for each in cards if each[0].chat_template), cards[0])
    features = list(dict.fromkeys(feature for each, _ in cards for feature in each.features))
    images = next((each.images for each, _ in cards if each.images), None)
    card = replace(card, max_length=max(each.max_length for each, _ in cards), features=features, images=images)
    try:
        kind = InputEncoder if card.pooling else PromptEncoder
        encoder = (
            None if card.forwards else kind(Tokenizer.from_str(zlib.decompress(revision.tokenizer).decode()), card)
        )
    except Exception as error:  # the tokenizers library raises plain Exceptions
        log.error("The tokenizer of %s cannot be read: %s", name, first_line(error))
        return None
    return ServedModel(
        name, revision.pk, revision.created_at, weights or "", card, [each.limits for each, _ in cards], encoder
    )
