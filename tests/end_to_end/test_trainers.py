"""TRL's own trainer and client, against a real model."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from benchmarks.models import SMOL
from tests.harness.site import ENDLESS, Site, until

pytestmark = [pytest.mark.slow, pytest.mark.postgresql]
SCRIPT = Path(__file__).parents[2] / "docs/guides/grpo.py"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("trainers"), REINS_LOCAL_USER="admin") as site:
        yield site.serve(SMOL, "--dtype=float32", "--logprobs-mode=processed")


def test_the_guides_script_trains_and_its_logprobs_are_ours_through_swaps_and_a_crash(site, monkeypatch, meanwhile):
    import torch

    monkeypatch.setattr(sys, "argv", [str(SCRIPT), SMOL, site.url, site.operator.key])
    trainer, gaps = runpy.run_path(str(SCRIPT))["trainer"], []
    roll_out = trainer.rollout_func

    @torch.no_grad()
    def compared(prompts, trainer):
        made = roll_out(prompts, trainer)
        for prompt, tokens, ours in zip(made["prompt_ids"], made["completion_ids"], made["logprobs"], strict=True):
            logits = trainer.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
            theirs = (logits / trainer.temperature).log_softmax(dim=1)[range(len(tokens)), tokens]
            gaps.append((theirs - torch.tensor(ours)).abs().max().item())
        return made

    def crash():
        until(lambda: site.query("SELECT 1 FROM requests_app_request WHERE label = '1' AND completion_tokens > 0"), 600)
        site.child("engine").kill()

    trainer.rollout_func, before = compared, trainer.model.model.norm.weight.clone()
    crashing = meanwhile(crash)
    trainer.train()
    crashing.result()
    assert len(gaps) == 12 and max(gaps) < 0.001 and not torch.equal(before, trainer.model.model.norm.weight)
    assert [row["attempts"] for row in site.operator.rows()] == [1, 2, 1]
    lines = map(json.loads, site.operator.get("/api/rollouts/export.jsonl").text.splitlines())
    assert {(line["label"], span["version"]) for line in lines for span in line["weight_versions"]} == {
        (step, step) for step in "012"
    }


def test_trls_client_pauses_and_resumes(site):
    from trl.generation.async_vllm_client import AsyncVLLMClient

    client, running = AsyncVLLMClient(site.url), site.operator.start_endless(**ENDLESS)
    client.wait_for_server_ready()
    client.pause()
    count = site.operator.record(running)["completion_tokens"]
    assert site.engine()["state"] == "paused" and client.get_max_model_len() == 8192
    client.resume()
    site.operator.grows(running)
    assert site.operator.record(running)["completion_tokens"] > count
