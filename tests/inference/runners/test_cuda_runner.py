"""Whole models on the GPU's runner, against transformers. They need no download.

Without a GPU, the kernels run in Triton's interpreter, the layers are traced but not compiled, and nothing is captured.
"""

import random

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from benchmarks.models import FAMILIES, HYBRIDS
from inference.interface.backend import EngineRequest
from inference.interface.errors import ModelError
from inference.interface.options import QUANTIZATIONS
from inference.interface.params import SamplingParams
from inference.kernels.cuda import attention, recurrent
from inference.kernels.cuda.attention import Attention
from inference.kernels.cuda.dense import DenseProduct
from inference.kernels.cuda.kernels import CudaKernels
from inference.layers import ops
from inference.layers.recurrent import Probe
from inference.models import hardware
from inference.runners import selection
from inference.runners.cuda import CudaRunner
from tests.inference.kernels.devices import DEVICE, ON_GPU, needs_a_gpu, slow_without_a_gpu
from tests.inference.rigs import VOCABULARY, engine_of, finish, small_source, spoil

MODELS = FAMILIES | HYBRIDS
COMPILE = torch.compile
NEW_TOKENS = 20 if ON_GPU else 4
SIZES = {"kv_cache_tokens": 256, "max_sequences": 4, "step_tokens": 40}
STORY = random.Random(0).choices(range(3, VOCABULARY), k=70)
SMALLEST = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
HALF = "bfloat16" if ON_GPU else "float32"  # Triton's interpreter computes tl.dot wrongly in bfloat16


@pytest.fixture(autouse=True)
def on_the_gpus_runner(monkeypatch):
    def choose(device, dtype, fused, original=selection.choose_kernels):
        return CudaKernels(device, dtype) if fused else original(device, dtype, fused)

    torch._dynamo.reset()
    counters.clear()
    monkeypatch.setattr(selection, "choose_kernels", choose)
    if not ON_GPU:
        monkeypatch.setattr(torch, "compile", only_trace)
        monkeypatch.setattr(attention, "MERGED_AT_ONCE", 1)  # the interpreter takes long for each program
        monkeypatch.setattr(recurrent, "PROMPTS_AT_ONCE", 1)
        monkeypatch.setattr(hardware, "has_fp8", lambda device: True)


def only_trace(function, dynamic, options):
    return COMPILE(function, dynamic=dynamic, backend="eager")


def serve(source, **options):
    engine = engine_of(source, DEVICE, **{"dtype": "float32"} | SIZES | options)
    assert isinstance(engine.model, CudaRunner) and "without graphs" not in engine.model.description
    engine.overlap = True
    spoil(engine.model)
    return engine


def greedy(source, prompt):
    """It computes the whole text for each token, so that no cache of transformers' has a part in the result."""
    tokens = list(prompt)
    for _ in range(NEW_TOKENS):
        (best, second), (token, _) = source(torch.tensor([tokens]), use_cache=False).logits[0, -1].topk(2)
        assert best - second > 1e-4, "rounding would decide this prompt's output, so it proves nothing"
        tokens.append(token.item())
    return tokens[len(prompt) :]


def request(number, prompt):
    return EngineRequest(str(number), [prompt], SamplingParams(NEW_TOKENS, temperature=0, ignore_eos=True))


@slow_without_a_gpu
@pytest.mark.parametrize("family", [*FAMILIES, *(HYBRIDS if ON_GPU else ["qwen3.5"])])
def test_greedy_tokens_are_transformers_own_however_they_are_scheduled(family):
    source = small_source(**MODELS[family])
    source.set_attn_implementation("eager")
    engine, prompts = serve(source), [STORY, [7], [*STORY[:66], 5, 6], STORY[50:65]]
    compiled, expected = counters["stats"]["unique_graphs"], [greedy(source, prompt) for prompt in prompts]
    assert 0 < compiled <= source.config.num_hidden_layers and not counters["graph_break"]

    assert finish(engine, request(0, STORY))["0", 0].tokens == expected[0]  # alone, in two chunks
    for number in 1, 3, 2:  # each joins a batch that is decoding
        engine.add(request(number, prompts[number]))
    sequences = [engine.scheduler.requests[str(number)][0] for number in (1, 2, 3)]
    engine.step(), engine.step()
    engine.scheduler._preempt(sequences[2])
    finish(engine)
    assert [each.tokens[each.prompt_length :] for each in sequences] == expected[1:]
    assert sequences[1].processor.cached_tokens >= 48 and engine.scheduler.preemptions
    assert counters["stats"]["unique_graphs"] == compiled


@pytest.mark.slow
@pytest.mark.needs("g++")
def test_layers_that_are_really_compiled_pass_the_checks(monkeypatch):
    monkeypatch.setattr(torch, "compile", COMPILE)
    source = small_source(**FAMILIES["qwen3-moe"] | SMALLEST)
    assert finish(serve(source), request(0, [5, 6]))["0", 0].tokens == greedy(source, [5, 6])
    assert counters["inductor"]


class HostReads(TorchDispatchMode):
    """Notes the operators whose result or shape the host would have to wait for."""

    found = ()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.overloadpacket.__name__
        has_mask = name.startswith("index") and any(
            getattr(each, "dtype", None) == torch.bool for each in torch.utils._pytree.tree_leaves(arguments[1:])
        )
        if has_mask or name in (
            "item",
            "_local_scalar_dense",
            "is_nonzero",
            "nonzero",
            "_unique2",
            "bincount",
            "equal",
        ):
            self.found += (name,)
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("family", MODELS)
def test_no_family_reads_a_tensor_on_the_host(family):
    model = engine_of(small_source(**MODELS[family]), fused=False, **SIZES).model.model
    with torch.inference_mode(), ops.recurring(Probe()), HostReads() as reads:
        model.logits(model.hidden_states(torch.arange(5), torch.arange(5), lambda q, k, v: q[..., : v.shape[2]]))
        torch.ones(1).item()
    assert len(reads.found) == 1


@slow_without_a_gpu
@pytest.mark.parametrize("method", QUANTIZATIONS[1:])
def test_quantized_experts_and_tied_embeddings_pass_the_checks_and_generate(method):
    source = small_source(**FAMILIES["qwen3-moe"] | SMALLEST, tie_word_embeddings=True)
    engine = serve(source, quantize=method, dtype=HALF)
    assert finish(engine, request(0, [5, 6]))["0", 0].token_count == NEW_TOKENS


@pytest.mark.parametrize(
    ("kind", "name", "cause"), [(DenseProduct, "multiply", "the product with"), (Attention, "__call__", "layer 0")]
)
def test_a_wrong_kernel_stops_the_start(monkeypatch, kind, name, cause):
    run = getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *arguments: run(*arguments).roll(1, -1))
    with pytest.raises(ModelError, match=f"fail their check: .*{cause}.*REINS_FUSED=0"):
        serve(small_source(**SMALLEST))


@slow_without_a_gpu
def test_draft_tokens_are_verified_in_a_graph():
    engine = serve(small_source(**SMALLEST))

    def generate(prediction):
        params = SamplingParams(9, seed=1, ignore_eos=True, prediction=prediction)
        return finish(engine, EngineRequest("a", [[5] * 12], params))["a", 0]

    tokens = generate([]).tokens
    found = generate([*tokens[:5], tokens[5] ^ 1, *tokens[6:]])
    assert (found.tokens, found.accepted_drafts > 0, found.rejected_drafts > 0) == (tokens, True, True)


@needs_a_gpu
def test_a_step_never_makes_torch_wait_for_the_device():
    engine = serve(small_source(**FAMILIES["gemma4"]), dtype="bfloat16")
    biased = SamplingParams(9, top_k=5, top_p=0.9, logit_bias={3: 1.0}, ignore_eos=True)
    engine.add(EngineRequest("a", [[5] * 20], biased))
    engine.add(EngineRequest("b", [[6]], SamplingParams(4, temperature=0, repetition_penalty=1.2, ignore_eos=True)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert sum(len(engine.step().outputs) for _ in range(12)) == 13
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_a_gpu
def test_a_model_that_waits_for_the_device_runs_without_graphs(monkeypatch):
    source = small_source(**SMALLEST)
    kind = type(source.model.norm)
    monkeypatch.setattr(kind, "forward", lambda norm, x, run=kind.forward: run(norm, x) * len(x[0, 0, :1].tolist()))
    engine = engine_of(source, DEVICE, dtype="float32", **SIZES)
    assert "without graphs" in engine.model.description
    assert finish(engine, request(0, STORY))["0", 0].tokens == greedy(source, STORY)
