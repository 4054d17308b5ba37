import pytest
from tokenizers import Tokenizer, processors

from inference.interface.card import ModelCard
from inference.interface.errors import PromptError, PromptTooLongError
from inference.text.prompts import PromptEncoder

BOS = "<|im_start|>"
ROLES = "{% for message in messages %}{{ message.role }}:{{ message.content }};{% endfor %}"
TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.fixture(scope="module")
def encoder_for(tokenizer):
    adds_bos = Tokenizer.from_str(tokenizer.to_str())
    adds_bos.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 1)])
    return lambda template: PromptEncoder(adds_bos, ModelCard(32, 49152, [2], {}, template, {"bos_token": BOS}, []))


def chat_ids(encoder, messages, variables):
    return encoder.encode(encoder.lay_out(messages, variables, ()))[0]


def test_there_is_one_bos_whoever_writes_it(encoder_for):
    encoder = encoder_for("{{ bos_token }}{{ messages[0].content }}")
    chat = chat_ids(encoder, [{"role": "user", "content": "hi"}], {})
    assert chat == encoder.text("hi") == encoder.text(f"{BOS}hi")
    assert chat.count(1) == 1


@pytest.mark.parametrize(
    ("template", "role"), [(ROLES, "system"), (ROLES.replace(".role", ".role | replace('developer', 'dev')"), "dev")]
)
def test_the_developer_role_is_system_unless_the_template_knows_it(encoder_for, template, role):
    assert encoder_for(template).lay_out([{"role": "developer", "content": "Hi"}], {}, ()).text == f"{role}:Hi;"


def test_a_callers_variables_reach_the_template(encoder_for, tokenizer):
    ids = chat_ids(encoder_for("{{ mood }}"), [{"role": "user", "content": ""}], {"mood": "calm"})
    assert tokenizer.decode(ids) == "calm"


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "no chat template"), ("{{ raise_exception('Roles must alternate') }}", "alternate")]
)
def test_a_chat_that_cannot_be_rendered_says_why(encoder_for, template, cause):
    with pytest.raises(PromptError, match=cause):
        chat_ids(encoder_for(template), [{"role": "user", "content": "hi"}], {})


def test_a_prompt_must_leave_room_for_one_token(encoder_for):
    encoder = encoder_for(None)
    assert encoder.ids([5] * 31) == [5] * 31
    with pytest.raises(PromptTooLongError, match=r"is 32 tokens.*has 32 tokens"):
        encoder.ids([5] * 32)


def test_a_huge_text_is_refused_without_being_tokenized(encoder_for):
    with pytest.raises(PromptTooLongError, match="at least"):
        encoder_for(None).text("word " * 1_000_000)


def test_a_text_far_past_the_context_is_tokenized_only_in_part(tokenizer, monkeypatch):
    encoder = PromptEncoder(tokenizer, ModelCard(20_000, 49152, [2], {}, None, {}, []))
    tokenize, lengths = encoder._tokenize, []
    monkeypatch.setattr(encoder, "_tokenize", lambda text, *more: lengths.append(len(text)) or tokenize(text, *more))
    with pytest.raises(PromptTooLongError, match="at least"):
        encoder.text("word " * 200_000)
    assert sum(lengths) < 150_000
    just_fits = " international" * 19_999
    assert encoder.text(just_fits) == tokenizer.encode(just_fits).ids


def test_a_template_that_repeats_a_callers_value_is_stopped_early(encoder_for):
    encoder = encoder_for("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}{{ raise_exception('end') }}")
    with pytest.raises(PromptTooLongError, match="4194304 characters"):
        chat_ids(encoder, TURNS * 50, {"eos_token": "x" * 100_000})


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in messages %}{% for b in messages if b.role == 'x' %}{% endfor %}{% endfor %}",
        "{% for a in messages %}{% set _ = messages | tojson %}{% endfor %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for n in [60] recursive %}{% if n %}{{ loop([n - 1, n - 1]) }}{% endif %}{% endfor %}",
    ],
    ids=["loops", "a slow body", "constants", "a macro", "a recursive loop"],
)
def test_a_template_that_runs_too_long_is_stopped(encoder_for, monkeypatch, source):
    monkeypatch.setattr("inference.text.prompts.TEMPLATE_SECONDS", 0.05)
    with pytest.raises(PromptError, match=r"may run for 0\.05 s"):
        chat_ids(encoder_for(source), TURNS * 5000, {})


def test_results_that_follow_each_other_make_one_turn(encoder_for):
    messages = [{"role": role, "content": str(n)} for n, role in enumerate(["tool", "tool", "assistant", "tool"])]
    rendered = (
        encoder_for("{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}").lay_out(messages, {}, ()).text
    )
    result = "<tool_response>\n{}\n</tool_response>".format
    assert rendered == f"user:{result(0)}\n{result(1)};assistant:2;user:{result(3)};"
