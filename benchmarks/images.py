"""Compares a served vision model with transformers' `generate`, for 8 clients that each send an image."""

import time
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import torch
import transformers
from PIL.Image import Image

from benchmarks.deployment import temporary_deployment
from benchmarks.vision import SMOLVLM, as_file, data_url, picture

CLIENTS, QUESTION = 8, "Describe this image."


class Reference:
    """The model's own processor and `generate`, in float32."""

    def __init__(self, name: str) -> None:
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        images = transformers.Idefics3ImageProcessorPil.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self._processor = transformers.Idefics3Processor(images, tokenizer, 64, tokenizer.chat_template)

    def generate(self, images: list[Image], question: str, tokens: int, is_low_detail: bool) -> list[Any]:
        """The prompt's and the output's tokens for each image. They make one batch."""
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        texts = [self._processor.apply_chat_template(chat, add_generation_prompt=True)] * len(images)
        settings = {"padding": True, "return_tensors": "pt", "do_image_splitting": not is_low_detail}
        inputs = self._processor(text=texts, images=[[each] for each in images], add_special_tokens=False, **settings)
        rows = self._model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=None).tolist()
        return [(row[:-tokens], row[-tokens:]) for row in rows]


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.images", description=__doc__)
    parser.add_argument("--detail", choices=("low", "high"), default="low")
    parser.add_argument("--tokens", type=int, default=64, help="of each answer")
    options = parser.parse_args()
    images, is_low = [picture(seed, 640, 480) for seed in range(CLIENTS + 1)], options.detail == "low"
    with temporary_deployment("sqlite") as deployment:
        headers = {"Authorization": f"Bearer {deployment.new_key('bench')}"}
        _, found = deployment.start(
            "serve", "--port=0", f"--model={SMOLVLM}", "--speculate=off", ready=r"curl (http://[^/]+)"
        )

        def ask(image: Image, detail: str = options.detail) -> None:
            parts = [{"type": "image_url", "image_url": {"url": data_url(as_file(image)), "detail": detail}}]
            messages = [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]
            body = {"messages": messages, "temperature": 0, "max_tokens": options.tokens, "ignore_eos": True}
            httpx.post(f"{found[1]}/v1/chat/completions", json=body, headers=headers, timeout=None).raise_for_status()

        ask(images.pop(), "low")
        started = time.perf_counter()
        list(ThreadPoolExecutor(CLIENTS).map(ask, images))
        seconds = {"Reins": time.perf_counter() - started}
    reference = Reference(SMOLVLM)
    reference.generate(images[:1], QUESTION, 2, True)
    for name, batches in ("in one batch", [images]), ("one by one", [[each] for each in images]):
        started = time.perf_counter()
        for batch in batches:
            reference.generate(batch, QUESTION, options.tokens, is_low)
        seconds[f"`generate`, {name}"] = time.perf_counter() - started
    for name, taken in seconds.items():
        print(f"{name}: {taken:.1f} s, or {taken / seconds['Reins']:.2f} times the time of Reins")


if __name__ == "__main__":
    main()
