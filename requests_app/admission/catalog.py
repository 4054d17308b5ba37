"""Which models are served, and how a web process gets their tokenizers without the weights."""

import threading
import zlib
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache

from django.db.models import BooleanField, ExpressionWrapper, Q
from django.utils import timezone
from tokenizers import Tokenizer

from inference.interface.card import ModelCard
from inference.text.prompts import PromptEncoder
from requests_app.core.errors import ApiError, quoted
from requests_app.lifecycle.housekeeping import no_engine
from requests_app.models import ModelRevision, Process
from requests_app.models.processes import LIVING

_loading = threading.Lock()


@dataclass(frozen=True)
class ServedModel:
    name: str
    revision_id: int
    created_at: datetime
    encoder: PromptEncoder


def publish(name: str, fingerprint: str, card: ModelCard, tokenizer: Tokenizer) -> ModelRevision:
    """An engine calls this once it has loaded its model."""
    content = {"card": card.to_json(), "tokenizer": zlib.compress(tokenizer.to_str().encode())}
    defaults = content | {"published_at": timezone.now()}
    return ModelRevision.objects.update_or_create(name=name, fingerprint=fingerprint, defaults=defaults)[0]


def served() -> list[ServedModel]:
    """The models for which a call would be admitted now."""
    engines = _recent_engines()
    names = sorted({engine.model for engine in engines})
    return [model for name in names if (model := _latest(name, engines))]


def resolve(name: str | None) -> ServedModel:
    """None stands for the only model that is served."""
    engines = _recent_engines()
    if name is None:
        name = _only_name(engines)
    names = sorted({engine.model for engine in engines})
    if name in names:
        if model := _latest(name, engines):
            return model
        raise ApiError("model_unavailable", f"{name} is being loaded for the first time. Try again shortly.", "model")
    if ModelRevision.objects.filter(name=name).exists():
        raise no_engine(name)
    known = ", ".join(names) or "none"
    raise ApiError("model_not_found", f"There is no model {quoted(name)}. The models served are: {known}.", "model")


@dataclass(frozen=True)
class _Engine:
    model: str
    living: bool
    revision_id: int | None
    published_at: datetime | None


def _recent_engines() -> list[_Engine]:
    living = ExpressionWrapper(LIVING, BooleanField())
    # An engine that stopped before it had loaded has served nothing.
    engines = Process.objects.engines().recent().filter(Q(stopped_at=None) | Q(revision__isnull=False))
    return [_Engine(*row) for row in engines.values_list("model", living, "revision", "revision__published_at")]


def _only_name(engines: list[_Engine]) -> str:
    names = sorted({engine.model for engine in engines if engine.living} or {engine.model for engine in engines})
    if not names:
        raise ApiError("model_unavailable", "No engine is running. Start one with `reins engine`.", "model")
    if len(names) > 1:
        raise ApiError("missing_field", f"`model` is required, as several are served: {', '.join(names)}.", "model")
    return names[0]


def _latest(name: str, engines: list[_Engine]) -> ServedModel | None:
    """The newest revision that a living engine has loaded. If none has, it is the one that was published last."""
    loaded = [(e.published_at, e.revision_id) for e in engines if e.model == name and e.living and e.revision_id]
    newest = max(loaded) if loaded else _last_published(name)
    with _loading:
        return _load(*newest) if newest else None


def _last_published(name: str) -> tuple[datetime, int] | None:
    return ModelRevision.objects.filter(name=name).order_by("-published_at").values_list("published_at", "pk").first()


@lru_cache(maxsize=16)
def _load(published_at: datetime, revision_id: int) -> ServedModel:
    """`published_at` is part of the cache's key, because an engine with other flags publishes another card."""
    revision = ModelRevision.objects.get(pk=revision_id)
    tokenizer = Tokenizer.from_str(zlib.decompress(revision.tokenizer).decode())
    encoder = PromptEncoder(tokenizer, ModelCard(**revision.card))
    return ServedModel(revision.name, revision.pk, revision.created_at, encoder)
