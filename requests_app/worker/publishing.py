"""Stores what web processes need to know about a model that an engine serves."""

import zlib

from django.db import transaction
from django.utils import timezone

from inference.interface.backend import Description
from inference.interface.options import EngineOptions
from requests_app.lifecycle import matching
from requests_app.models import ModelControl, ModelRevision, Process
from requests_app.models.fields import compact_json
from requests_app.models.processes import UPSTREAM, describe_weights
from requests_app.worker import pins


def publish(engine: Process, options: EngineOptions, model: Description) -> ModelRevision:
    """Also sets the new values on `engine`. Safe to repeat."""
    card, tokenizer = model.card, model.tokenizer
    # Streams wait for this after a crash, so it takes the quickest level of compression.
    shared = {"tokenizer": zlib.compress(tokenizer.encode(), 1), "published_at": timezone.now()}
    with transaction.atomic():
        revision, _ = ModelRevision.objects.update_or_create(shared, name=options.name, fingerprint=model.fingerprint)

        commit = None if options.upstream else model.commit  # an upstream does not say which commit it has loaded
        engine.revision, engine.card = revision, compact_json(card.to_json())
        engine.weights = describe_weights(model.fingerprint, commit, model.quantization)
        if options.forwards:
            engine.weights = UPSTREAM + (options.upstream_model or options.model)
        engine.context, engine.features = card.limits
        engine.upstream_rank = options.upstream_rank
        engine.save(update_fields=["revision", "card", "weights", "context", "features", "upstream_rank"])
        if not (options.upstream or card.pooling):
            ModelControl.objects.get_or_create(model=options.name)
        if model.commit:
            pins.remember(options, model.commit)
    matching.lower_unmet_needs()
    return revision
