import pytest

from tests.models import save_tiny, smol_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return smol_tokenizer().backend_tokenizer


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("models") / "tiny", max_position_embeddings=2**17)
