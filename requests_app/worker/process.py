"""Puts an engine process together: three threads, and what happens when one of them stops."""

import asyncio
import gc
import logging
import os
import threading

from inference.options import EngineOptions
from requests_app import catalog, notices
from requests_app.stopping import on_stop_request
from requests_app.worker.exchange import Exchange
from requests_app.worker.model_loop import ModelLoop
from requests_app.worker.worker import Worker

log = logging.getLogger(__name__)


def run_engine(options: EngineOptions) -> None:
    """Serve until asked to stop. Raises ModelError if the model cannot be loaded."""
    exchange = Exchange()
    worker = Worker(exchange, options.name)
    loop_is_over = threading.Event()
    loaded = threading.Event()

    def keep_the_record() -> None:
        try:
            worker.run()
            if loaded.is_set():
                loop_is_over.wait()
            worker.leave()
        except BaseException:
            log.exception("The engine can no longer keep the record, so it stops")
            os._exit(1)
        if not loop_is_over.is_set():
            os._exit(0)  # nothing else interrupts a download or a compiler

    async def listen() -> None:
        async for notice in notices.listen(notices.ENGINES):
            worker.hear(notice)

    on_stop_request(exchange.stop)
    recorder = threading.Thread(target=keep_the_record, name="worker")
    recorder.start()
    threading.Thread(target=asyncio.run, args=[listen()], name="listener", daemon=True).start()
    try:
        loop = _load(options, exchange, worker)
        loaded.set()
        loop.run()
    finally:
        loop_is_over.set()
        exchange.stop()
        recorder.join()


def _load(options: EngineOptions, exchange: Exchange, worker: Worker) -> ModelLoop:
    log.info("Loading %s", options.model)
    from inference.loading import load_engine  # torch takes seconds to import, and the heartbeat should not wait

    engine, fingerprint = load_engine(options)
    model = engine.runner.model
    details = f"{str(model.dtype).removeprefix('torch.')}, {model.description}, context {engine.card.max_length}"
    revision = catalog.publish(options.name, fingerprint, engine.card, engine.tokenizer)
    gc.collect()
    gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
    log.info("Engine ready on %s: %s, KV cache of %d tokens", model.device, details, engine.cache_tokens_total)
    worker.announce(revision, device=str(model.device), details=details, kv_tokens_total=engine.cache_tokens_total)
    return ModelLoop(engine, exchange)
