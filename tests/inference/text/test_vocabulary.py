from inference.text.vocabulary import Vocabulary


def test_tokens_bytes_join_into_the_text(tokenizer):
    text = " A flamingo 🦩\n<|im_end|>é"
    assert b"".join(map(Vocabulary(tokenizer).bytes_of, tokenizer.encode(text).ids)) == text.encode()
