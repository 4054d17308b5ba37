"""Stores what web processes need to know about a model that an engine has loaded."""

import zlib

from django.db import transaction
from django.utils import timezone

from inference.interface.backend import Loaded
from inference.interface.options import EngineOptions
from requests_app.lifecycle import matching
from requests_app.models import ModelRevision, Process
from requests_app.models.fields import compact_json
from requests_app.models.processes import describe_weights
from requests_app.worker import pins


def publish(engine: Process, options: EngineOptions, loaded: Loaded) -> ModelRevision:
    """Also sets the new values on `engine`. Safe to repeat."""
    card = loaded.engine.card
    shared = {"tokenizer": zlib.compress(loaded.engine.tokenizer.to_str().encode()), "published_at": timezone.now()}
    with transaction.atomic():
        revisions = ModelRevision.objects.only("name", "fingerprint")  # the stored card may be unreadable
        revision, _ = revisions.get_or_create(
            name=options.name, fingerprint=loaded.fingerprint, defaults=shared | {"card": card.to_json()}
        )
        # Earlier releases know only the revision's card, so it must stay true of their engines, and of the largest.
        others = Process.objects.living().filter(revision=revision).exclude(pk=engine.pk)
        if not others.exclude(context__lte=card.max_length).exists():
            shared["card"] = card.to_json()
        revisions.filter(pk=revision.pk).update(**shared)

        commit = None if options.upstream else loaded.commit  # an upstream does not say which commit it has loaded
        engine.revision, engine.card = revision, compact_json(card.to_json())
        engine.weights = describe_weights(loaded.fingerprint, commit, loaded.quantization)
        engine.context, engine.features = card.limits
        engine.save(update_fields=["revision", "card", "weights", "context", "features"])
        if loaded.commit:
            pins.remember(options, loaded.commit)
    matching.lower_unmet_needs()
    return revision
