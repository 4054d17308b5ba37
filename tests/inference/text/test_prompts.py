import pytest
from tokenizers import Tokenizer, processors

from inference.interface.card import ModelCard
from inference.interface.errors import PromptError, PromptTooLongError
from inference.text.prompts import PromptEncoder

BOS = "<|im_start|>"
ROLES = "{% for message in messages %}{{ message.role }};{% endfor %}"


@pytest.fixture(scope="module")
def encoder_for(tokenizer):
    adds_bos = Tokenizer.from_str(tokenizer.to_str())
    adds_bos.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 1)])
    return lambda template: PromptEncoder(adds_bos, ModelCard(32, 49152, [2], {}, template, {"bos_token": BOS}, []))


def test_there_is_one_bos_whoever_writes_it(encoder_for):
    encoder = encoder_for("{{ bos_token }}{{ messages[0].content }}")
    chat = encoder.chat([{"role": "user", "content": "hi"}], {})
    assert chat == encoder.text("hi") == encoder.text(f"{BOS}hi")
    assert chat.count(1) == 1


@pytest.mark.parametrize(("template", "role"), [(ROLES, "system"), (ROLES + "{# 'developer' #}", "developer")])
def test_the_developer_role_is_system_unless_the_template_knows_it(encoder_for, tokenizer, template, role):
    assert tokenizer.decode(encoder_for(template).chat([{"role": "developer", "content": ""}], {})) == f"{role};"


def test_a_callers_variables_reach_the_template(encoder_for, tokenizer):
    ids = encoder_for("{{ mood }}").chat([{"role": "user", "content": ""}], {"mood": "calm"})
    assert tokenizer.decode(ids) == "calm"


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "no chat template"), ("{{ raise_exception('Roles must alternate') }}", "alternate")]
)
def test_a_chat_that_cannot_be_rendered_says_why(encoder_for, template, cause):
    with pytest.raises(PromptError, match=cause):
        encoder_for(template).chat([{"role": "user", "content": "hi"}], {})


def test_a_prompt_must_leave_room_for_one_token(encoder_for):
    encoder = encoder_for(None)
    assert encoder.ids([5] * 31) == [5] * 31
    with pytest.raises(PromptTooLongError, match=r"is 32 tokens.*has 32 tokens"):
        encoder.ids([5] * 32)


def test_a_huge_text_is_refused_without_being_tokenized(encoder_for):
    with pytest.raises(PromptTooLongError, match="at least"):
        encoder_for(None).text("word " * 1_000_000)
