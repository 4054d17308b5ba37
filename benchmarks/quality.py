"""Measures how far quantized models are from their checkpoint, as llama.cpp's `llama-perplexity` does.

A text is cut into chunks, and the second half of each is scored. The checkpoint's log probabilities are kept in the
format of `llama-perplexity --kl-divergence-base`, so both programs can be measured against the same file.
"""

import struct
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor

from inference.interface.backend import EngineRequest
from inference.interface.options import DEFAULT_MODEL, DTYPES, QUANTIZATIONS, EngineOptions
from inference.interface.params import SamplingParams
from inference.local.engine import Engine
from inference.local.loading import load_engine
from inference.scheduler.blocks import blocks_for
from inference.scheduler.plan import Plan, Span
from inference.scheduler.sequence import Sequence
from inference.text.processor import ProcessorFactory

CHUNK = 512
SCORED = range(CHUNK // 2, CHUNK - 1)
DEPTH = 16  # the file keeps log probabilities down to this far below the best, in 16 bits
HEADER = struct.Struct("<8s3i")  # a mark, the tokens in a chunk, the vocabulary's size and the number of chunks


def main() -> None:
    options = parse_arguments()
    if not options.reference.exists():
        text = options.text.read_text() if options.text else "\n".join(topics.values())
        write_reference(options.reference, load(options.model, None, "float32"), text, -(-options.tokens // CHUNK))
    print("| weights | mean KL divergence | same top token |\n| --- | --- | --- |")
    for name in options.weights:
        model, method = (options.model, name) if name in QUANTIZATIONS else (name, None)
        divergence, agreement = compare(options.reference, load(model, method, options.dtype))
        error = divergence.std() / len(divergence) ** 0.5
        print(f"| {Path(name).name} | {divergence.mean():.5f} ± {error:.5f} | {agreement.mean():.2%} |", flush=True)


def load(model: str, method: str | None, dtype: str) -> Engine:
    return load_engine(EngineOptions(model, quantize=method, dtype=dtype, kv_cache_tokens=CHUNK, step_tokens=CHUNK))[0]


@torch.inference_mode()
def log_probabilities(engine: Engine, chunks: list[list[int]]) -> Iterator[Tensor]:
    factory = ProcessorFactory(engine.tokenizer, engine.card)
    for tokens in chunks:
        sequence = Sequence(factory.create(EngineRequest("quality", [tokens[: SCORED.stop]], SamplingParams()))[0])
        sequence.blocks.extend(range(blocks_for(CHUNK)))
        yield engine.model.run(Plan([Span(sequence, 0, SCORED.stop, False, SCORED)])).log_softmax(dim=1).cpu()


def write_reference(path: Path, engine: Engine, text: str, count: int) -> None:
    tokens, vocabulary = engine.tokenizer.encode(text).ids, engine.card.vocabulary_size
    if len(tokens) < count * CHUNK:
        raise SystemExit(f"The text has only {len(tokens)} tokens.")
    chunks, partial = np.array(tokens[: count * CHUNK], np.int32).reshape(count, CHUNK), path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(HEADER.pack(b"_logits_", CHUNK, vocabulary, count) + chunks.tobytes())
        for values in log_probabilities(engine, chunks.tolist()):
            best, rows = values.amax(dim=1, keepdim=True), np.zeros(len(values), row_type(vocabulary))
            rows["scale"], rows["least"] = DEPTH / 65535, (best - DEPTH).numpy()
            rows["steps"][:, :vocabulary] = ((values - best + DEPTH).clamp(min=0) * (65535 / DEPTH)).round().numpy()
            file.write(rows.tobytes())
    partial.rename(path)


def compare(path: Path, engine: Engine) -> tuple[Tensor, Tensor]:
    """For each scored position, the divergence from the reference, and whether the top token is the same."""
    divergences, agreements = [], []
    with path.open("rb") as file:
        _, length, vocabulary, count = HEADER.unpack(file.read(HEADER.size))
        if (length, vocabulary) != (CHUNK, engine.card.vocabulary_size):
            raise SystemExit(
                f"{path} has chunks of {length} tokens and a vocabulary of {vocabulary}, which do not fit."
            )
        for found in log_probabilities(engine, np.fromfile(file, np.int32, count * CHUNK).reshape(count, -1).tolist()):
            rows = np.fromfile(file, row_type(vocabulary), len(SCORED))
            expected = torch.from_numpy(rows["steps"][:, :vocabulary] * rows["scale"] + rows["least"])
            divergences.append((expected.exp() * (expected - found) * (expected > -DEPTH)).sum(dim=1))
            agreements.append(expected.argmax(dim=1) == found.argmax(dim=1))
    return torch.cat(divergences), torch.cat(agreements).float()


def row_type(vocabulary: int) -> np.dtype:
    return np.dtype([("scale", "<f4", (1,)), ("least", "<f4", (1,)), ("steps", "<u2", (vocabulary + vocabulary % 2,))])


def parse_arguments() -> Namespace:
    parser = ArgumentParser("python -m benchmarks.quality", description="Compares quantized models with their source.")
    parser.add_argument("reference", type=Path, help="the checkpoint's log probabilities; written if it does not exist")
    parser.add_argument("weights", nargs="*", help="int8, int4 or a GGUF file of the model")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="for the quantized models")
    parser.add_argument("--text", type=Path, help="default: Python's language reference, from the standard library")
    parser.add_argument("--tokens", type=int, default=20_000)
    return parser.parse_args()


if __name__ == "__main__":
    main()
