"""Changes a `reins engine` process that has this folder on its PYTHONPATH. Python imports this file when it starts.

SABOTAGE names a fault to plant. FAKE_ENGINE replaces the model with the fake backend of `benchmarks.fake`.
RANDOM_WEIGHTS names a shape of `benchmarks.gpu.models`, whose weights are then made up in place of being read.
"""

import os
import signal
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any


def use_fake_backend(tokenizer_folder: Path) -> None:
    """Stands in for the module that loads a local model, so that the real one, and torch, are never imported."""
    from benchmarks.fake.engine import load_fake

    loading = sys.modules["inference.local.loading"] = ModuleType("inference.local.loading")
    vars(loading)["load_local"] = partial(load_fake, tokenizer_folder)
    vars(loading)["describe_local"] = lambda options: load_fake(tokenizer_folder, options).description
    preloading = sys.modules["inference.local.preloading"] = ModuleType("inference.local.preloading")
    vars(preloading)["preload"] = lambda: None


def use_random_weights(shape: str) -> None:
    from benchmarks.gpu.models import RandomWeights
    from inference.local import loading

    vars(loading)["open_source"] = lambda options: RandomWeights(shape)


def poison() -> None:
    """The engine dies of a prompt that starts with token 666, and hangs once for the prompt [777]."""
    from inference.scheduler.scheduler import Scheduler

    def plan(scheduler: Scheduler, limit: int, original: Any = Scheduler.plan) -> Any:
        spans = original(scheduler, limit)
        for span in spans:
            if span.sequence.tokens[0] == 666:
                os.kill(os.getpid(), signal.SIGKILL)
            if span.sequence.tokens[0] == 777 and span.start == 1:  # a resumed request starts again from 0
                threading.Event().wait()
        return spans

    Scheduler.plan = plan  # type: ignore[method-assign,assignment]


def leak() -> None:
    """An unfinished sequence that is aborted keeps a block."""
    from inference.scheduler.scheduler import Scheduler

    def remove(scheduler: Scheduler, sequence: Any, original: Any = Scheduler.remove) -> None:
        if not sequence.processor.finish_reason and sequence.generated % 5 == 0:
            del sequence.blocks[-1:]
        original(scheduler, sequence)

    Scheduler.remove = remove  # type: ignore[method-assign,assignment]


def unrecorded() -> None:
    """The texts of some tokens are sent to clients, and left out of the record."""
    import django

    os.environ["DJANGO_SETTINGS_MODULE"] = "reins.settings"
    django.setup()
    from requests_app.lifecycle import outputs

    def write(new: Any, serialized: Any, original: Any = outputs.write) -> Any:
        changed = {pk: o if o.tokens[0] % 100 else replace(o, texts=["", *o.texts[1:]]) for pk, o in new.items()}
        return original(changed, serialized)

    outputs.write = write  # type: ignore[assignment]


# `reins serve` forks its engines from the warm parent. On macOS, an engine's model process is a new interpreter.
if {"engine", "reins.supervisor.warm_parent", "--multiprocessing-fork"} & set(sys.orig_argv):
    if folder := os.environ.get("FAKE_ENGINE"):
        use_fake_backend(Path(folder))
    if shape := os.environ.get("RANDOM_WEIGHTS"):
        use_random_weights(shape)
    if fault := os.environ.get("SABOTAGE"):
        {"poison": poison, "leak": leak, "unrecorded": unrecorded}[fault]()
