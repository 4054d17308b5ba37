"""Keeps a model from the hub at one commit, because other weights could not continue its live requests."""

import logging
from dataclasses import replace
from typing import Any

from inference.interface.errors import ModelError, cause_of
from inference.interface.options import EngineOptions
from requests_app.models import Pin

log = logging.getLogger(__name__)


def applied(options: EngineOptions) -> EngineOptions:
    """Adds the commit that the model's revision stands for here, if it has been resolved before."""
    if options.is_local or options.forwards:
        return options
    commit = _pinned(options)
    if commit and commit != options.revision:
        log.info("Keeping %s at commit %s. To move it, run `reins pull`.", options.revision or "main", commit)
    return replace(options, commit=commit)


def remember(options: EngineOptions, commit: str) -> None:
    """Pins a commit that has loaded. A pin that was made or moved meanwhile stays."""
    Pin.objects.get_or_create(**_key(options), defaults={"commit": commit})


def pull(options: EngineOptions) -> tuple[str | None, str]:
    """Downloads the commit that the revision names on the hub now, and pins it. Returns the old pin and the new."""
    from inference.models import hub  # Its imports take time, and an engine's start does not need them.

    try:
        if options.forwards:
            raise ModelError("nothing is downloaded for --upstream-api chat")
        if options.is_local:
            raise ModelError(
                f"it is a {'file' if options.is_gguf else 'folder'}, and only a model from the hub has commits"
            )
        hub.require_reachable(options.model.partition(":")[0], options.revision)
        commit = _download_gguf(options) if options.is_gguf else _download_checkpoint(options)
    except Exception as error:
        raise ModelError(f"Cannot pull {options.model}: {cause_of(error)}") from error
    before = _pinned(options)
    Pin.objects.update_or_create(**_key(options), defaults={"commit": commit})
    return before, commit


def _download_checkpoint(options: EngineOptions) -> str:
    from inference.models import checkpoint

    trusts_code = options.trust_remote_code
    folder = checkpoint.locate(options.model, revision=options.revision, with_code=trusts_code, with_weights=False)
    if not options.upstream:
        from inference.models import sentence
        from inference.weights.checkpoint import Checkpoint

        Checkpoint(folder, options, sentence.task_of(folder, options))  # it refuses what the small files show
        sentence.fetch_modules(options.model, folder)
        checkpoint.fetch_weights(options.model, folder)
    return folder.name


def _download_gguf(options: EngineOptions) -> str:
    """Reads the header too, so that the pin does not move to a file that no engine could start on."""
    from inference.weights.gguf import locating, model

    files = locating.locate(options.model, options.revision)
    model.GgufModel(files).read_tokenizer()
    return str(files.commit)


def _pinned(options: EngineOptions) -> str | None:
    return Pin.objects.filter(**_key(options)).values_list("commit", flat=True).first()


def _key(options: EngineOptions) -> dict[str, Any]:
    return {"model": options.model, "revision": options.revision or "main"}
