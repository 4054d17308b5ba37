"""With images too, greedy output in float32 equals transformers' `generate`, however the engine schedules it."""

import gc
from dataclasses import dataclass, replace
from functools import cache
from io import BytesIO
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image

from benchmarks.vision import SMOLVLM, VISION_FAMILIES, as_file, picture, save_tiny_vision
from inference.interface.backend import EngineRequest, OpenChoice
from inference.interface.options import EngineOptions
from inference.interface.params import SamplingParams
from inference.layers import tower
from inference.local import images as encoding
from inference.local.loading import describe_local, load_engine
from inference.models.checkpoint import locate, read_tokenizer
from inference.text import image_files
from inference.text.image_prompts import ShownImage
from inference.text.prompts import PromptEncoder
from tests.inference.image_references import processed
from tests.inference.rigs import finish, spoil

NEW_TOKENS = 8
WIDE, TALL, OTHER = (as_file(picture(*each)) for each in [(1, 90, 50), (2, 33, 70), (3, 90, 50)])
CHATS = [
    ["Look at this picture:", WIDE, "What is in it?"],
    ["No picture here."],
    [TALL, "and", WIDE, "Which is larger?"],
    ["Look at this picture:", OTHER, "What is in it?"],  # the first one's tokens
    ["Look at this picture:", WIDE, "What is in it? And in this one?", TALL, "Say."],
]
QUICK = {"idefics3-fused", "gemma4-fused", "qwen3_5-fused", "mistral3-general", "gemma3-general"}
CASES = [
    pytest.param((name, path), id=f"{name}-{path}", marks=() if f"{name}-{path}" in QUICK else pytest.mark.slow)
    for path in ("fused", "general")
    for name in VISION_FAMILIES
] + [pytest.param((SMOLVLM, "fused"), id="real", marks=pytest.mark.slow)]


@dataclass
class Case:
    engine: object
    expected: list
    is_low_detail: bool

    def request(self, index, key=None, generated=(), **fields):
        return request_for(self.engine, CHATS[index], key or str(index), self.is_low_detail, generated, **fields)

    def run(self, *requests):
        """Returns the tokens of each request, whose steps must be shared with none that is unfinished."""
        outputs = finish(self.engine, *requests)
        assert self.engine.cache_tokens_used == 0 and not self.engine.scheduler.with_images
        return [outputs[each.key, 0] for each in requests]


def request_for(engine, parts, key, is_low_detail=False, generated=(), tokens=NEW_TOKENS, n=1, **fields):
    content = [
        each if type(each) is str else ShownImage(image_files.inspect(each, 10**8), is_low_detail) for each in parts
    ]
    encoder = encoder_of(engine)
    prompt, placed = encoder.encode(encoder.lay_out([{"role": "user", "content": content}], {}, []))
    media = [replace(each, data=data) for each, data in zip(placed, filter(is_file, parts), strict=True)]
    params = SamplingParams(tokens, temperature=0, ignore_eos=True, top_logprobs=0, n=n)
    choices = [OpenChoice(index, generated, len(generated)) for index in range(n)]
    return EngineRequest(key, [prompt], params, choices, media=media, **fields)


def encoder_of(engine):
    if not hasattr(engine, "encoder"):
        engine.encoder = PromptEncoder(engine.tokenizer, engine.card)
    return engine.encoder


def is_file(part):
    return type(part) is bytes


def generate(source, folder, parts, is_low_detail=False, tokens=NEW_TOKENS):
    tokenizer = read_tokenizer(folder, EngineOptions())
    content = [{"type": "image"} if is_file(each) else {"type": "text", "text": each} for each in parts]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    shown = [Image.open(BytesIO(each)) for each in filter(is_file, parts)]
    inputs = processed(source.config, folder, tokenizer, text, shown, is_low_detail)
    source.generation_config.eos_token_id = None
    output = source.generate(
        **inputs, max_new_tokens=tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    best, second = torch.cat(output.logits).log_softmax(dim=1).topk(2).values.T
    assert (best - second).min() > 1e-4, "rounding would decide this prompt's output, so it proves nothing"
    prompt, new = output.sequences[0, :-tokens].tolist(), output.sequences[0, -tokens:].tolist()
    return SimpleNamespace(prompt=prompt, tokens=new, logprobs=best.tolist())


def assert_equal(output, expected):
    assert output.tokens == expected.tokens
    assert [marks["logprobs"][0][1] for marks in output.marks] == pytest.approx(expected.logprobs, abs=2e-3)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The real model sees each image as one tile, since all of its tiles take a CPU half a minute."""

    @cache
    def work_out(name):
        if name == SMOLVLM:
            folder = locate(name)
            source = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        else:
            source = save_tiny_vision(folder := tmp_path_factory.mktemp(name), name)
        return folder, [generate(source, folder, parts, name == SMOLVLM) for parts in CHATS]

    return work_out


@pytest.fixture(scope="module", params=CASES)
def loaded(request, reference):
    name, path = request.param
    folder, expected = reference(name)
    sizes = {"kv_cache_tokens": 2048, "max_sequences": 8}
    engine, _ = load_engine(EngineOptions(str(folder), dtype="float32", fused=path == "fused", **sizes))
    assert engine.model.description.startswith(path)
    engine.overlap = path == "general"  # as on a GPU
    spoil(engine.model)
    return Case(engine, expected, name == SMOLVLM)


@pytest.fixture
def case(loaded, monkeypatch):
    loaded.engine.scheduler.cache.reset_prefix_cache()
    monkeypatch.setattr(loaded.engine.scheduler, "step_tokens", loaded.engine.scheduler.step_tokens)
    return loaded


@pytest.fixture
def tower_calls(case, monkeypatch):
    calls, embed = [], case.engine.images.tower.embed
    monkeypatch.setattr(case.engine.images.tower, "embed", lambda inputs: calls.append(inputs) or embed(inputs))
    return calls


def test_the_prompt_has_the_tokens_of_the_models_own_processor(case):
    assert [case.request(index).prompts[0] for index in range(len(CHATS))] == [each.prompt for each in case.expected]


def test_alone(case):
    assert_equal(*case.run(case.request(0)), case.expected[0])


def test_in_a_batch_that_mixes_images_with_decoding(case):
    order, outputs = (1, 0, 2, 3, 4), {}
    case.engine.add(case.request(1, "stream", tokens=40, owner=2))
    case.engine.step()
    outputs = finish_beside(case.engine, [case.request(index) for index in order])
    for index in order:
        assert outputs[str(index)] == case.expected[index].tokens


def finish_beside(engine, requests):
    """For an engine that has other requests under way."""
    for request in requests:
        assert engine.add(request) is None
    sequences = {each.key: engine.scheduler.requests[each.key][0] for each in requests}
    while len(engine):
        assert not engine.step().failures
    return {key: each.tokens[each.prompt_length :] for key, each in sequences.items()}


def test_in_chunks(case):
    case.engine.scheduler.step_tokens = 13
    assert_equal(*case.run(case.request(2)), case.expected[2])


def test_from_the_cache_which_tells_images_apart(case, tower_calls):
    first = case.request(0)
    case.run(first)
    case.engine.images._kept.clear()
    tower_calls.clear()
    for index, least, calls in (0, first.media[0].end // 16 * 16, None), (3, 0, 1), (4, first.media[0].end - 15, 2):
        [output] = case.run(case.request(index))
        assert_equal(output, case.expected[index])
        assert least <= output.cached_tokens <= (first.media[0].start if index == 3 else len(first.prompts[0]))
        if calls is None:  # The image has been passed by the end of the hit.
            assert not tower_calls
        else:
            assert len(tower_calls) == calls


def test_from_a_cached_prefix_that_ends_inside_an_image(case):
    request = case.request(0)
    case.run(request)
    blocks = (request.media[0].start + 16) // 16
    pool = case.engine.scheduler.cache.managers[0].pool
    case.engine.add(request)
    sequence = case.engine.scheduler.requests["0"][0]
    pool._hash_of[pool.by_hash[sequence.block_hash(blocks)]] = b"gone"
    pool.by_hash[b"gone"] = pool.by_hash.pop(sequence.block_hash(blocks))
    [output] = finish(case.engine).values()
    assert_equal(output, case.expected[0])
    assert output.cached_tokens <= 16 * blocks < request.media[0].end


@pytest.mark.parametrize("is_decoding", [False, True])
def test_after_preemption(case, is_decoding):
    scheduler, request = case.engine.scheduler, case.request(2)
    scheduler.step_tokens = 24
    case.engine.add(request)
    sequence = scheduler.requests["2"][0]
    while sequence.computed <= (sequence.prompt_length + 2 if is_decoding else request.media[0].start):
        case.engine.step()
    scheduler._preempt(sequence)
    scheduler.cache.reset_prefix_cache()
    assert not any(each is not None for each in sequence.media.embeddings)
    finish_beside(case.engine, [])
    assert sequence.tokens[sequence.prompt_length :] == case.expected[2].tokens


def test_when_continued_from_stored_tokens(case):
    expected = case.expected[2].tokens
    assert finish_beside(case.engine, [case.request(2, generated=expected[:3])]) == {"2": expected}


def test_the_choices_of_a_request_compute_its_image_once(case):
    outputs = finish(case.engine, request := case.request(0, n=3))
    assert [outputs["0", index].tokens for index in range(3)] == [case.expected[0].tokens] * 3
    assert outputs["0", 2].cached_tokens > request.media[0].end - 16


@pytest.fixture(scope="module")
def small(reference):
    folder, expected = reference("mistral3")
    engine, _ = load_engine(EngineOptions(str(folder), dtype="float32", fused=False, kv_cache_tokens=2048))
    return Case(engine, expected, False)


@pytest.fixture
def slow_tower(small, monkeypatch):
    """Each step gives the tower one tiny piece."""
    monkeypatch.setattr(tower, "CPU_PIECE", 1e5)
    monkeypatch.setattr(encoding.ImageEncoder, "_pause", lambda self: self._end_slice())
    small.engine.images._end_slice = lambda: end_slice(small.engine.images)
    small.engine.images.forget()
    small.engine.scheduler.cache.reset_prefix_cache()
    return small


def end_slice(encoder):
    encoder._deadline = 0
    encoding.getcurrent().parent.switch()


def test_a_stream_gets_a_token_in_every_step_while_two_users_take_turns_in_the_tower(slow_tower, monkeypatch):
    engine, images = slow_tower.engine, slow_tower.engine.images
    monkeypatch.setattr(images, "_slice", lambda *_: 60)
    monkeypatch.setattr(engine, "speculates", False)
    engine.add(slow_tower.request(1, "stream", tokens=400, owner=1))
    engine.step()
    for index, owner in (0, 2), (3, 3):
        engine.add(slow_tower.request(index, owner=owner))
    first, second = (engine.scheduler.requests[key][0] for key in "03")
    steps_of_both = 0
    while not (first.generated and second.generated):
        outputs = engine.step().outputs
        if sum(bool(user.jobs and user.first.run) for user in images._users.values()) == 2:
            steps_of_both += 1
            assert "stream" in [each.key for each in outputs] or "stream" not in engine.scheduler.requests
    assert steps_of_both > 20
    finish_beside(engine, [])
    assert [each.tokens[each.prompt_length :] for each in (first, second)] == [
        slow_tower.expected[at].tokens for at in (0, 3)
    ]


def test_an_abort_ends_the_tower_midway_and_frees_what_it_held(slow_tower):
    engine = slow_tower.engine
    engine.add(slow_tower.request(2, owner=1))
    while not ((user := engine.images._users.get(1)) and user.jobs and user.first.run):
        engine.step()
    run = user.first.run
    engine.abort("2")
    gc.collect()
    assert (run.dead, engine.images._users, engine.cache_tokens_used) == (True, {}, 0)
    assert_equal(*slow_tower.run(slow_tower.request(2)), slow_tower.expected[2])


def test_an_image_that_cannot_be_decoded_fails_only_its_request(small):
    bad, engine = small.request(0, "bad"), small.engine
    engine.add(replace(bad, media=[replace(bad.media[0], digest="other", data=WIDE[:60])]))
    engine.add(small.request(3))
    good, failures = engine.scheduler.requests["3"][0], []
    while len(engine):
        failures += engine.step().failures
    assert [(each.key, each.kind, each.code) for each in failures] == [("bad", "final", "invalid_value")]
    assert good.tokens[good.prompt_length :] == small.expected[3].tokens


def test_embeddings_are_reused_only_within_a_cache_scope(small, monkeypatch):
    calls, embed = [], small.engine.images.tower.embed
    monkeypatch.setattr(small.engine.images.tower, "embed", lambda inputs: calls.append(1) or embed(inputs))
    for scope, text, count in ("a", "One", 1), ("a", "Another", 1), ("b", "One", 2):
        small.run(request_for(small.engine, [text, WIDE, "?"], "key", tokens=1, cache_scope=scope))
        assert len(calls) == count


def test_a_checkpoint_with_no_processor_is_served_as_its_text_model(small, tmp_path):
    save_tiny_vision(tmp_path, "mistral3")
    assert describe_local(EngineOptions(str(tmp_path))).card.images == small.engine.card.images
    (tmp_path / "preprocessor_config.json").unlink()
    engine, _ = load_engine(EngineOptions(str(tmp_path), fused=False, kv_cache_tokens=256))
    assert (engine.card.images, engine.add(small.request(0)).code) == (None, "unsupported_feature")
