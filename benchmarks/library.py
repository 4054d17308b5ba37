"""Times one call of `LLM.chat` on many short prompts, beside the bare engine and transformers' `generate_batch`."""

import random
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.deployment import Deployment
from benchmarks.models import SMOL
from benchmarks.speed.quiet import wait_for_quiet
from benchmarks.speed.workloads import Prompts, Workload
from reins import LLM, SamplingParams

Chats = list[list[dict[str, str]]]
Run = Callable[[Chats], float]  # returns output tokens per second

WARM_UP_PROMPTS = 16
QUEUED = 128  # sequences that the bare engine has at any time, which is twice what a step can take


@contextmanager
def library(options: Namespace, tokenizer: Any) -> Iterator[Run]:
    params = SamplingParams(temperature=0, max_tokens=options.output_tokens, ignore_eos=True)

    def run(chats: Chats) -> float:
        started, results = time.perf_counter(), llm.chat(chats, params)
        return sum(len(each.outputs[0].token_ids) for each in results) / (time.perf_counter() - started)

    with tempfile.TemporaryDirectory(prefix="reins-benchmark-") as folder:
        settings = {"DATABASE_URL": "", "REDIS_URL": ""} | Deployment(Path(folder)).environment
        with LLM(options.model, settings=settings, dtype=options.dtype, speculate="off") as llm:
            yield run


@contextmanager
def bare(options: Namespace, tokenizer: Any) -> Iterator[Run]:
    """Its clock starts after the chats have been rendered and tokenized."""
    from benchmarks.speed.bare import measure
    from inference.interface.options import EngineOptions
    from inference.local.loading import load_engine

    engine, _ = load_engine(EngineOptions(options.model, dtype=options.dtype, speculate="off"))
    workload = Workload(QUEUED, options.prompts, options.words, options.output_tokens)
    yield lambda chats: measure(
        engine, workload, tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    )


@contextmanager
def transformers(options: Namespace, tokenizer: Any) -> Iterator[Run]:
    """Its defaults suit a GPU. With the same pages and steps as ours, it shares the chats' first tokens as we do."""
    from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    generation = GenerationConfig(max_new_tokens=options.output_tokens, do_sample=False, eos_token_id=-1)

    def run(chats: Chats) -> float:
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        sizes = ContinuousBatchingConfig(page_size=16, num_blocks=1024, max_batch_tokens=options.peer_step_tokens)
        started, results = time.perf_counter(), model.generate_batch(prompts, generation, sizes)
        return sum(len(each.generated_tokens) for each in results.values()) / (time.perf_counter() - started)

    yield run


CONTENDERS = {each.__name__: each for each in (library, bare, transformers)}


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.library", description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--prompts", type=int, default=2000)
    parser.add_argument("--words", type=int, default=2, help="in each prompt, besides the chat template's tokens")
    parser.add_argument("--output-tokens", type=int, default=4)
    parser.add_argument("--peer-step-tokens", type=int, default=320, help="transformers' max_batch_tokens")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompts = Prompts(tokenizer.backend_tokenizer)
    random.seed(0)
    chats = [
        [{"role": "user", "content": prompts.text(options.words)}] for _ in range(WARM_UP_PROMPTS + options.prompts)
    ]
    for name in options.only:
        with CONTENDERS[name](options, tokenizer) as run:
            run(chats[:WARM_UP_PROMPTS])
            wait_for_quiet()
            print(f"{name}: {run(chats[WARM_UP_PROMPTS:]):.1f} output tokens/s", flush=True)


if __name__ == "__main__":
    main()
