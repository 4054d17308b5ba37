"""After a swap an engine computes exactly what one that was started from the new files does."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.models import FAMILIES, HYBRIDS
from benchmarks.vision import as_file, picture, save_tiny_vision
from inference.interface.backend import EngineRequest
from inference.interface.control import SLEEP, DesiredState, Version
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.local.loading import load_engine
from inference.runners.cpu.runner import CpuRunner
from inference.scheduler.converging import Converger
from tests.inference.local.test_engine_tokens import letter_tokenizer
from tests.inference.local.test_images import request_for
from tests.inference.rigs import finish, small_source

PROMPT, PARAMS = list(range(5, 45)), SamplingParams(12, temperature=0, ignore_eos=True, top_logprobs=0)
slow = pytest.mark.slow


def save(folder, family="llama", dtype=torch.float32, noise=0.0):
    source = small_source(**(FAMILIES | HYBRIDS)[family]).to(dtype)
    for tensor in source.state_dict().values():
        if tensor.is_floating_point():
            tensor += noise * torch.randn_like(tensor)
    source.save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return folder


def start(folder, **options):
    return load_engine(EngineOptions(str(folder), **{"dtype": "float32", "kv_cache_tokens": 1024} | options))[0]


def answer(engine, request=None):
    [output] = finish(engine, request or EngineRequest("a", [PROMPT], PARAMS)).values()
    return output.tokens, [marks["logprobs"][0][1] for marks in output.marks]


class Driver:
    """Does what a worker and a model loop do."""

    def __init__(self, engine, scratch):
        self.outputs, self._scratch, self._serial = [], scratch, 0
        self.converger = Converger(engine, lambda result: self.outputs.extend(result.outputs), lambda: None)
        self.want()

    def want(self, **state):
        self._serial += 1
        self.converger.want(DesiredState(self._serial, self._scratch, **state))
        while self.converger.is_busy:
            self.converger.advance()
        return self.converger.reached.outcomes

    def swap(self, folder):
        return self.want(weights=Version(str(folder), "new", folder), cache_resets=self._serial)[str(folder)]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"quantize": "int8"}),
        ("gpt-oss", {}),
        ("qwen3.5", {}),
        ("llama", {"fused": False}),
        pytest.param("llama", {"dtype": "bfloat16"}, marks=slow),
        pytest.param("gpt-oss", {"fused": False, "quantize": "int4"}, marks=slow),
        *(pytest.param(name, {}, marks=slow) for name in ("gemma4", "granite-h-moe", "nemotron-h-moe", "lfm2-moe")),
    ],
)
def test_a_swap_a_sleep_and_a_swap_back(tmp_path, monkeypatch, family, options):
    """The first weights fit bfloat16 exactly, and so are stored narrower than those that a trainer has changed."""
    old, new = save(tmp_path / "old", family, torch.bfloat16), save(tmp_path / "new", family, noise=0.03)
    engine, expected = start(old, **options), answer(start(new, **options))
    driver, before = Driver(engine, tmp_path / "sleep"), answer(engine)
    monkeypatch.setattr(CpuRunner, "_trace", None)
    assert driver.swap(new) == "" and answer(engine) == expected != before
    assert driver.want(is_halted=True, sleep_level=2) == {SLEEP: ""} and not driver.converger.can_step
    assert driver.want() == {SLEEP: ""} and answer(engine) == expected
    assert driver.swap(None) == "" and answer(engine) == before


def test_a_sequence_goes_on_under_the_new_weights_as_if_it_had_been_sent_then(tmp_path):
    engine, fresh = start(save(tmp_path / "old"), fused=False), start(new := save(tmp_path / "new", noise=0.03))
    engine.overlap, engine.speculates, driver = True, False, Driver(engine, tmp_path)  # as on a GPU
    engine.add(EngineRequest("a", [PROMPT], PARAMS))
    early = [token for _ in range(5) for output in engine.step().outputs for token in output.tokens]
    driver.swap(new)
    [under_way] = driver.outputs
    early += under_way.tokens
    [rest] = finish(engine).values()
    assert rest.tokens == answer(fresh, EngineRequest("b", [PROMPT + early], PARAMS))[0][: 12 - len(early)]


def test_the_vision_tower_is_swapped_too(tmp_path):
    model = save_tiny_vision(old := tmp_path / "old", "idefics3")
    save_tiny_vision(new := tmp_path / "new", "idefics3")
    for tensor in model.model.vision_model.parameters():
        tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(new)
    engine, parts = start(old), ["What is ", as_file(picture(1, 40, 40)), "?"]
    before = answer(engine, request_for(engine, parts, "a"))
    assert Driver(engine, tmp_path).swap(new) == ""
    assert (
        answer(engine, request_for(engine, parts, "a")) == answer(start(new), request_for(engine, parts, "a")) != before
    )


def _edit_weights(change):
    def edit(folder):
        change(tensors := load_file(folder / "model.safetensors"))
        save_file(tensors, folder / "model.safetensors")

    return edit


def _edit_config(folder):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"rms_norm_eps": 0.1})
    )


LAST = "model.layers.1.mlp.down_proj.weight"
FAULTS = {
    "not finite": _edit_weights(lambda tensors: tensors[LAST][-1, -1:].fill_(torch.nan)),
    "shape": _edit_weights(lambda tensors: tensors.update({LAST: tensors[LAST][:8].clone()})),
    "down_proj": _edit_weights(lambda tensors: tensors.pop(LAST)),
    "damaged or incomplete": lambda folder: Path.write_bytes(
        file := folder / "model.safetensors", file.read_bytes()[:-9]
    ),
    "rms_norm_eps": _edit_config,
}


def test_files_that_do_not_fit_are_refused_with_the_cause_and_change_nothing(tmp_path):
    engine = start(save(tmp_path / "old"))
    driver, before = Driver(engine, tmp_path), answer(engine)
    for number, (cause, spoil) in enumerate(FAULTS.items()):
        spoil(folder := save(tmp_path / str(number), noise=0.03))
        assert cause in driver.want(candidate=Version(cause, "bad", folder))[cause]
        assert driver.converger.can_step and answer(engine) == before


def test_a_sleep_that_cannot_store_the_weights_leaves_them_where_they_are(tmp_path):
    engine = start(save(tmp_path / "old"))
    (tmp_path / "taken").touch()
    driver, before = Driver(engine, tmp_path / "taken"), answer(engine)
    assert "FileExistsError" in driver.want(is_halted=True, sleep_level=1)[SLEEP]
    assert not driver.converger.reached.is_asleep and driver.want() == {} and answer(engine) == before
