"""Keeps a model from the hub at one commit, because other weights could not continue its live requests."""

import logging
from dataclasses import replace

from inference.interface.options import EngineOptions
from requests_app.models import ModelRevision, Pin

log = logging.getLogger(__name__)


def applied(options: EngineOptions) -> EngineOptions:
    """Adds the commit that the model's revision stands for here, if it has been resolved before."""
    if options.is_folder:
        return options
    key = _key(options)
    commit = Pin.objects.filter(**key).values_list("commit", flat=True).first()
    if commit is None and _was_served_unpinned(options):
        from inference.models import hub  # its imports take time, and most starts do not come here

        commit = hub.cached_commit(options.model)
    if commit and commit != options.revision:
        log.info("Keeping %s at commit %s. To move it, run `reins pull`.", key["revision"], commit)
    return replace(options, commit=commit)


def remember(options: EngineOptions, commit: str) -> None:
    """Pins a commit that has loaded. A pin that was made or moved meanwhile stays."""
    Pin.objects.get_or_create(**_key(options), defaults={"commit": commit})


def _key(options: EngineOptions) -> dict[str, str]:
    return {"model": options.model, "revision": options.revision or "main"}


def _was_served_unpinned(options: EngineOptions) -> bool:
    """Whether an earlier release, which kept no pins, has served the model. It took `main` into the hub's cache."""
    if options.revision or Pin.objects.filter(model=options.model).exists():
        return False
    return ModelRevision.objects.filter(name=options.name).exists()
