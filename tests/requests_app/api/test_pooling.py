"""Embeddings and rerank through the whole stack, with real models and real clients."""

import numpy as np
import ollama
import psutil
import pytest

from benchmarks.models import MINILM, RERANKER
from benchmarks.services import until
from tests.harness import batches
from tests.harness.site import HELLO, Site, unique
from tests.inference.local.references import DOCUMENTS, EMBEDDINGS, QUERY, SCORES, TEXTS

MANY = [f"Text number {number}, " + "and more " * 100 for number in range(2048)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("pooling")) as site:
        site.serve_config({"model": MINILM}, {"model": RERANKER, "aliases": ["ranker"], "on_demand": True})
        site.ana = site.operator.new_key("ana")
        yield site
        assert "Traceback" not in site.log


def count_vectors(site):
    return site.query("SELECT count(*) FROM requests_app_vectors")[0][0]


def start(site, meanwhile, texts):
    """Returns the coming reply and the request's id, once some of the texts are done."""
    reply = meanwhile(site.ana.post, "/v1/embeddings", json={"input": texts, "request_id": (label := unique())})
    return reply, until(lambda: [row for row in site.ana.rows(label=label) if row["first_token_at"]])[0]["id"]


def test_the_openai_client_gets_the_models_vectors_and_only_the_inputs_are_kept(site):
    client = site.ana.openai()
    reply = client.embeddings.create(model=MINILM, input=TEXTS)
    vectors = np.array([item.embedding for item in reply.data])
    np.testing.assert_allclose(vectors[:, :4], EMBEDDINGS[MINILM], atol=1e-4)
    floats = client.embeddings.create(model=MINILM, input=TEXTS, encoding_format="float")
    np.testing.assert_allclose([item.embedding for item in floats.data], vectors, atol=1e-6)
    [short] = client.embeddings.create(model=MINILM, input=TEXTS[0], dimensions=8).data
    np.testing.assert_allclose(short.embedding, vectors[0, :8] / np.linalg.norm(vectors[0, :8]), atol=1e-5)

    record = site.ana.record(reply.id)
    assert (record["endpoint"], record["status"], record["input"]["input"]) == ("embeddings", "completed", TEXTS)
    counts = [site.ana.post("/tokenize", json={"model": MINILM, "prompt": text}).json()["count"] for text in TEXTS]
    assert record["prompt_tokens"] == reply.usage.total_tokens == sum(counts)
    until(lambda: count_vectors(site) == 0)
    with site.admin() as browser:
        assert reply.id in browser.get("/admin/requests_app/request/", params={"q": reply.id}).text


def test_the_ollama_client_gets_the_same_vectors_and_a_long_text_is_cut_unless_it_says_no(site):
    client = site.ana.ollama()
    reply = client.embed(f"{MINILM}:latest", TEXTS)
    np.testing.assert_allclose(np.array(reply.embeddings)[:, :4], EMBEDDINGS[MINILM], atol=1e-4)
    assert site.ana.rows()[0]["prompt_tokens"] == reply.prompt_eval_count
    np.testing.assert_allclose(client.embeddings(MINILM, TEXTS[0]).embedding, reply.embeddings[0], atol=1e-5)
    assert len(client.embed(MINILM, "word " * 900, dimensions=8).embeddings[0]) == 8
    with pytest.raises(ollama.ResponseError, match="tokens"):
        client.embed(MINILM, "word " * 900, truncate=False)
    assert client.embed(MINILM, []).embeddings == [] and client.show(MINILM).capabilities == ["embedding"]


@pytest.mark.slow
def test_the_cohere_clients_get_the_models_order(site):
    import cohere

    best_first = np.argsort(SCORES)[::-1].tolist()
    body = {"model": "ranker", "query": QUERY, "documents": DOCUMENTS}
    reply = cohere.ClientV2(site.ana.key, base_url=site.url).rerank(**body)
    assert [each.index for each in reply.results] == best_first
    np.testing.assert_allclose([each.relevance_score for each in reply.results], sorted(SCORES)[::-1], atol=1e-3)
    [best] = cohere.Client(site.ana.key, base_url=site.url).rerank(**body, top_n=1, return_documents=True).results
    assert best.document.text == DOCUMENTS[best_first[0]]
    assert site.ana.record(reply.id)["endpoint"] == "rerank"


def test_langchain_embeds_and_reranks(site):
    from langchain_cohere import CohereRerank
    from langchain_openai import OpenAIEmbeddings

    url, key = site.url, site.ana.key
    embeddings = OpenAIEmbeddings(model=MINILM, base_url=f"{url}/v1", api_key=key, check_embedding_ctx_length=False)
    np.testing.assert_allclose(np.array(embeddings.embed_documents(TEXTS))[:, :4], EMBEDDINGS[MINILM], atol=1e-4)
    [best] = CohereRerank(model="ranker", base_url=url, cohere_api_key=key, top_n=1).rerank(DOCUMENTS, QUERY)
    assert best["index"] == np.argmax(SCORES)


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("/v1/embeddings", {"input": ["a", "word " * 255]}, "input[1]", "257 tokens, and the model takes at most 256"),
        ("/rerank", {"query": "a", "documents": ["a", "b", "word " * 9999]}, "documents[2]", "more than 512 tokens"),
        ("/v1/embeddings", {"input": [[9906, 1917]]}, "input[0]", "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": ["a", 7]}, "input[1]", "must be a string"),
        ("/v1/embeddings", {"input": []}, "input", "at least one"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input", "at most 2048"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions", "have 384"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name", "prompts are: none"),
        ("/v1/embeddings", {"input": "a", "model": "ranker"}, "model", "/v1/rerank"),
        ("/v1/chat/completions", {"messages": HELLO, "model": MINILM}, "model", "/v1/embeddings"),
    ],
)
def test_a_bad_call_is_refused_and_recorded(site, path, body, param, words):
    reply = site.ana.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]
    assert site.ana.record(reply.headers["X-Request-Id"])["status"] == "rejected"


def test_a_long_input_is_truncated_when_the_caller_asks(site):
    def embed(text, **body):
        reply = site.ana.post("/v1/embeddings", json={"input": text} | body).json()
        return reply["usage"]["total_tokens"], reply["data"][0]["embedding"]

    assert embed("word " * 500_000, truncate=True) == embed("word " * 254)
    assert embed("one two three", truncate_prompt_tokens=4) == embed("one two") == embed([101, 2028, 2048, 102])
    documents = ["word " * 20_000, "A pear."]
    ranked = site.ana.post("/v1/rerank", json={"query": "pear", "documents": documents, "truncate": True}).json()
    assert [each["document"]["text"] for each in ranked["results"]] == documents[::-1]


@pytest.mark.slow
@pytest.mark.both_databases
def test_a_large_call_lets_others_pass_and_ends_at_an_abort(site, meanwhile):
    reply, request_id = start(site, meanwhile, MANY)
    assert site.operator.post("/v1/embeddings", json={"input": "a"}).status_code == 200
    assert site.ana.abort(request_id)["aborted"]
    assert reply.result().status_code == 410 and "data" not in reply.result().json()
    until(lambda: count_vectors(site) == 0 and not any(engine["sequences"] for engine in site.engines()))


def test_a_client_that_leaves_takes_its_work_with_it(site):
    with site.ana.send_raw("/v1/embeddings", {"input": MANY, "request_id": (label := unique())}):
        [row] = until(lambda: [row for row in site.ana.rows(label=label) if row["first_token_at"]])
    assert site.ana.ended(row["id"])["abort_reason"] == "disconnect"
    until(lambda: count_vectors(site) == 0)


def test_a_retry_is_computed_again_as_the_vectors_are_gone(site):
    replies = [site.ana.post("/v1/embeddings", json={"input": "a"}, headers={"Idempotency-Key": "k"}) for _ in "12"]
    assert replies[0].json()["data"] == replies[1].json()["data"]


@pytest.mark.slow
def test_a_crash_loses_no_vector(site, meanwhile):
    pid = next(engine["pid"] for engine in site.engines() if engine["model"] == MINILM)
    reply, request_id = start(site, meanwhile, [*MANY[:100], *TEXTS])
    psutil.Process(pid).kill()
    data = reply.result().json()["data"]
    assert [item["index"] for item in data] == list(range(100 + len(TEXTS)))
    np.testing.assert_allclose([item["embedding"][:4] for item in data[100:]], EMBEDDINGS[MINILM], atol=1e-4)
    assert site.ana.record(request_id)["attempts"] == 2


def test_a_batch_of_embeddings_has_the_vectors_of_live_calls(site):
    bodies = [{"model": MINILM, "input": text} for text in TEXTS] + [{"model": MINILM, "input": TEXTS}]
    _, output, errors = batches.results(site.ana, batches.start(site.ana, bodies, "/v1/embeddings"))
    vectors = [item["embedding"][:4] for line in output.values() for item in line["response"]["body"]["data"]]
    assert errors == {}
    np.testing.assert_allclose(vectors, [*EMBEDDINGS[MINILM]] * 2, atol=1e-4)
    until(lambda: count_vectors(site) == 0)
