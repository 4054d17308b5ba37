import pytest

from tests.harness.scripted_upstream import KEY, ScriptedUpstream, deltas, end_chat
from tests.harness.site import Site, unique


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """Reins in front of a scripted chat upstream. Only images may come from this machine."""
    upstream = ScriptedUpstream()
    with Site(tmp_path_factory.mktemp("gateway"), THEIR_KEY=KEY, REINS_IMAGE_NETWORKS="127.0.0.1/32") as site:
        site.serve("large", f"--upstream={upstream.url}", "--upstream-api=chat", "--upstream-key-env=THEIR_KEY")
        site.upstream = upstream
        yield site
        assert "Traceback" not in site.log
    upstream.shutdown()


@pytest.fixture
def upstream(gateway):
    gateway.upstream.answer(lambda body: [*deltas("Hello"), *end_chat()])
    return gateway.upstream


@pytest.fixture
def ana(gateway):
    with gateway.operator.new_key(unique()) as client:
        yield client


@pytest.fixture
def claude(gateway, ana):
    import anthropic

    return anthropic.Anthropic(base_url=gateway.url, api_key=ana.key).messages
