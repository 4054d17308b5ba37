"""Trains a model with TRL's GRPOTrainer, while Reins generates the rollouts.

python grpo.py MODEL URL KEY
"""

import sys
import tempfile

import requests
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

model, url, key = sys.argv[1:4]
reins, folder = requests.Session(), tempfile.TemporaryDirectory()
reins.headers["Authorization"] = f"Bearer {key}"


def post(path: str, **body: object) -> dict:
    reply = reins.post(url + path, json=body)
    assert reply.ok, reply.text
    return reply.json()


def roll_out(prompts: list[str], trainer: GRPOTrainer) -> dict:
    step = str(trainer.state.global_step)
    trainer.model.save_pretrained(folder.name)
    post("/update_weights_from_disk", model_path=folder.name, weight_version=step)
    settings = {"temperature": trainer.temperature, "max_tokens": trainer.max_completion_length}
    reply = post("/v1/completions", prompt=prompts, logprobs=0, return_token_ids=True, request_id=step, **settings)
    return {
        "prompt_ids": [choice["prompt_token_ids"] for choice in reply["choices"]],
        "completion_ids": [choice["token_ids"] for choice in reply["choices"]],
        "logprobs": [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]],
    }


def reward(completions: list[str], **others: object) -> list[float]:
    """This one likes short words."""
    return [text.count(" ") / max(1, len(text)) for text in completions]


settings = GRPOConfig(
    output_dir=folder.name,
    model_init_kwargs={"dtype": "float32"},
    use_cpu=not torch.cuda.is_available(),
    bf16=False,
    max_steps=3,
    learning_rate=1e-5,
    per_device_train_batch_size=4,
    num_generations=4,
    max_completion_length=32,
    temperature=0.8,
    save_strategy="no",
    report_to="none",
)
prompts = Dataset.from_dict({"prompt": ["Once upon a time", "The sea is", "My favourite food is"]})
trainer = GRPOTrainer(model, reward, settings, prompts, rollout_func=roll_out)

if __name__ == "__main__":
    trainer.train()
