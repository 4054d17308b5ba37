"""The fake backend itself. The package's docstring describes how it behaves."""

import hashlib
import json
import random
import re
import time
import zlib
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from tokenizers import Tokenizer

from benchmarks.fake import RESTING_SEED, SCRIPT_MARKER
from inference.interface.backend import Loaded
from inference.interface.card import FEATURES, ModelCard
from inference.interface.control import Tick
from inference.interface.errors import ModelError, SequenceError
from inference.interface.images import SQUARE, ImageCard
from inference.interface.options import EngineOptions
from inference.interface.output import StepResult
from inference.scheduler.backend import ScheduledBackend
from inference.scheduler.blocks import BLOCK_SIZE, BlockPool, blocks_for
from inference.scheduler.budget import StepLimit
from inference.scheduler.cache import KVCache
from inference.scheduler.scheduler import Scheduler
from inference.scheduler.sequence import Adapter, Sequence
from inference.text.chat_setup import set_up_chat

CONTEXT = 2**17
STEP_SECONDS = 0.005
SHORTEST_OUTPUT = 48
IMAGES = ImageCard(SQUARE, "<gh_stars>", "<empty_output>", {"tokens": 40}, "<gh_stars>", "<issue_closed>")


def load_fake(folder: Path, options: EngineOptions) -> Loaded:
    """`folder` holds the tokenizer's files."""
    if options.model.startswith("/") and not options.is_local:
        raise ModelError(f"Cannot load {options.model}: there is no such folder")
    while options.is_local and Path(options.model, "downloading").exists():
        time.sleep(STEP_SECONDS)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    pool = BlockPool(blocks_for(options.kv_cache_tokens or CONTEXT))
    card = ModelCard(
        max_length=min(options.max_model_len or CONTEXT, pool.total * BLOCK_SIZE),
        vocabulary_size=tokenizer.get_vocab_size(),
        end_tokens=tokenizer.encode(config["eos_token"]).ids,
        defaults=options.sampling_defaults,
        chat_template=config["chat_template"],
        special_tokens={name: config[name] for name in ("bos_token", "eos_token", "unk_token", "pad_token")},
        features=["completions", "chat", *FEATURES],
    )
    if options.chat_template or options.response_format:  # this imports transformers
        card = set_up_chat(card, options)
    card = card.with_images(IMAGES) if "vision" in options.model else card
    max_sequences = options.max_sequences or 64
    scheduler = Scheduler(
        KVCache(pool), max_sequences=max_sequences, step_tokens=(options.step_tokens or 256) + max_sequences
    )
    engine = FakeEngine(scheduler, tokenizer, card)
    details = f"fake, context {card.max_length}, KV cache of {engine.cache_tokens_total} tokens"
    return Loaded(engine, hashlib.sha256(options.model.encode()).hexdigest(), "cpu", details)


class FakeWeights:
    """A number stands for them."""

    seed = 0

    def check(self, folder: Path | None) -> int:
        return _number_in(folder / "model.safetensors") if folder else 0

    def load(self, checked: int, tick: Tick) -> None:
        self.seed = checked

    def sleep(self, level: int, scratch: Path, tick: Tick) -> None:
        """They take no memory."""

    def wake(self, tick: Tick) -> None:
        """They took no memory."""


def _number_in(file: Path) -> int:
    if (weights := file.read_bytes()).startswith(b"misfit"):
        raise ModelError("it was trained on another base model")
    return zlib.crc32(weights)


class FakeEngine(ScheduledBackend):
    weights: FakeWeights

    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer, card: ModelCard) -> None:
        super().__init__(scheduler, tokenizer, card)
        self.weights = FakeWeights()
        self._words = [token for token in range(4000) if re.fullmatch(" [a-z]{3,}", tokenizer.decode([token]))]
        self._closers = card.end_tokens + [tokenizer.encode(text).ids[0] for text in ('"', '",', '"}', "}", "]", ",")]
        self._scripts: WeakKeyDictionary[Sequence, list[int] | None] = WeakKeyDictionary()

    def read_adapter(self, folder: Path) -> int:
        return _number_in(folder / "adapter_model.safetensors")

    def _place_adapter(self, read: int) -> Adapter:
        return Adapter(read, None)

    def _run_step(self) -> StepResult:
        firsts = (sequences[0] for sequences in self.scheduler.requests.values())
        if self.scheduler.requests and all(each.params.seed == RESTING_SEED and each.generated for each in firsts):
            time.sleep(STEP_SECONDS)
            return StepResult([], [])
        for sequence in self.scheduler.with_images:
            assert sequence.media
            sequence.media.embeddings[:] = [np.zeros(0)] * len(sequence.media.images)
        plan = self.scheduler.plan(StepLimit(self.scheduler.step_tokens, doubling_context=CONTEXT))
        if plan:
            time.sleep(STEP_SECONDS)
        else:
            self._wait_for_grammars()
        for span in plan.spans:
            if tokens := span.sequence.tokens[span.scored.start + 1 : span.scored.stop + 1]:
                processor = span.sequence.processor
                processor.add_prompt_scores(self._score(tokens, processor.prompt_top or 0), [1] * len(tokens))
        tokens = [self._sample(sequence) for sequence in plan.sampling]
        tops = [each.params.top_logprobs for each in plan.sampling if each.params.top_logprobs is not None]
        self.scheduler.record(plan)
        return self.scheduler.accept(plan.sampling, tokens, self._score(tokens, max(tops)) if tops else None)

    def _sample(self, sequence: Sequence) -> int:
        params, processor = sequence.params, sequence.processor
        seed: tuple[int, ...] = (processor.seed, processor.ordinal, sequence.generated) if params.temperature else ()
        seed += tuple(filter(None, (sequence.adapter.address, self.weights.seed)))
        seed += tuple(zlib.crc32(each.data) for each in sequence.processor.request.media)
        rng = random.Random(hash((*seed, *sequence.tokens)))  # every process gives integers the same hash
        try:
            mask = processor.grammar.allowed() if processor.grammar and processor.grammar.constrains else None
        except SequenceError as error:
            sequence.error = error
            return 0
        banned = {token for token, bias in params.logit_bias.items() if bias < 0}
        if sequence.generated < params.min_tokens:
            banned |= processor.end_tokens

        favoured = [token for token, bias in params.logit_bias.items() if bias > 0]
        candidates = sorted(favoured, key=params.logit_bias.__getitem__, reverse=True)
        if (script := self._script(sequence)) is not None:
            candidates += script[sequence.generated :][:1] if script else self._words[:1]
        if mask is not None and rng.random() < 0.5:  # random tokens would hardly ever close a string or a list
            candidates += rng.sample(self._closers, len(self._closers))
        elif sequence.generated >= SHORTEST_OUTPUT and not params.ignore_eos and rng.random() < 1 / 16:
            candidates += self.card.end_tokens
        candidates += rng.choices(self._words, k=8)
        for token in candidates:
            if token not in banned and (mask is None or mask[token]):
                return token
        return candidates[-1] if mask is None else int(rng.choice(mask.nonzero()[0]))

    def _script(self, sequence: Sequence) -> list[int] | None:
        """The tokens of the reply that the prompt asks for. An endless one has none."""
        if sequence not in self._scripts:
            prompt, self._scripts[sequence] = sequence.processor.prompt, None
            if self.tokenizer.token_to_id(SCRIPT_MARKER) in prompt:
                text = self.tokenizer.decode(prompt, skip_special_tokens=False)
                if found := re.match(f".*{SCRIPT_MARKER}([0-9a-f]+)[.](.*)", text, re.DOTALL):
                    replies = json.loads(bytes.fromhex(found[1]))
                    reply = replies[min(found[2].count("<tool_response>"), len(replies) - 1)]
                    tokens = [] if reply is None else self.tokenizer.encode(reply).ids + self.card.end_tokens
                    self._scripts[sequence] = tokens
        return self._scripts[sequence]

    def _score(self, tokens: list[int], top: int) -> np.ndarray:
        """A row for each token, as in `EngineOutput.scores`. The token always comes first among its alternatives."""
        scores = np.full((len(tokens), 1 + 2 * top), -1, np.float32)
        scores[:, 1::2] = [[token, *(word for word in self._words[:64] if word != token)][:top] for token in tokens]
        scores[:, 2::2] -= np.arange(top)
        return scores
