"""Prepares a request to embed or rerank with a model that an engine runs itself.

Such a request has one choice, with an empty piece for each input, so claiming, aborting and resuming work as they do
for generation. The results are stored by `lifecycle/vectors.py`.
"""

from collections.abc import Iterator

from inference.interface.card import RERANK, Limits, PoolingCard
from inference.interface.errors import PromptError
from inference.interface.params import SamplingParams
from inference.text.inputs import InputEncoder
from requests_app.admission.catalog import ServedModel
from requests_app.admission.costs import PROMPT_TOKENS, CallCosts
from requests_app.admission.prepare import assemble, prompt_errors
from requests_app.admission.requests import PoolingRequest
from requests_app.core.errors import invalid, quoted
from requests_app.lifecycle.changes import PreparedRequest

PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
# By default, LangChain sends the ids of OpenAI's own tokenizer, which stand for other words in any other model.
SEND_TEXTS = "Send texts. With LangChain's OpenAIEmbeddings, set `check_embedding_ctx_length=False`."


def prepare_pooling(request: PoolingRequest, model: ServedModel, costs: CallCosts) -> PreparedRequest:
    encoder, card = model.encoder, model.card.pooling
    assert isinstance(encoder, InputEncoder) and card
    if request.dimensions and request.dimensions > card.dimensions:
        raise invalid("dimensions", f"is {request.dimensions}, and this model's embeddings have {card.dimensions}")
    prompt, limit = _prompt(request, card), min(model.card.max_length, request.most_tokens or model.card.max_length)
    if request.task == RERANK:
        with prompt_errors("query"):
            [query] = encoder.bare([prompt + request.query])
    bare = _bare_tokens(request, encoder, "" if request.task == RERANK else prompt)
    prompts, first_segments = [], []
    for index in range(len(request.inputs)):
        with prompt_errors(f"{request.param}[{index}]"):
            tokens = next(bare)
            if request.task == RERANK:
                tokens = encoder.shortened(tokens, request.document_tokens or len(tokens))
                tokens, first_segment = encoder.pair(query, tokens, limit, request.truncates)
                first_segments.append(first_segment)
            else:
                tokens = encoder.single(tokens, limit, request.truncates)
        costs.add(PROMPT_TOKENS, len(tokens), request.param)
        prompts.append(tokens)
    params = SamplingParams(
        task=request.task,
        dimensions=request.dimensions if request.dimensions != card.dimensions else None,
        unpooled_tokens=0 if card.pools_prompt else encoder.prompt_length(prompt),
        first_segments=first_segments,
    )
    return assemble(request, model, costs, params, prompts, Limits(max(map(len, prompts)), 0))


def _prompt(request: PoolingRequest, card: PoolingCard) -> str:
    if request.prompt_name and request.prompt_name not in card.prompts:
        known = ", ".join(card.prompts) or "none"
        raise invalid("prompt_name", f"is {quoted(request.prompt_name)}, and this model's prompts are: {known}")
    names = request.prompt_name, *PROMPT_NAMES.get(request.input_type or "", ()), card.default_prompt
    return next((card.prompts[name] for name in names if name in card.prompts), "")


def _bare_tokens(request: PoolingRequest, encoder: InputEncoder, prompt: str) -> Iterator[list[int]]:
    if isinstance(request.inputs[0], str):
        yield from encoder.bare([prompt + text for text in request.inputs])
        return
    if prompt:
        raise PromptError(f"The model's prompt cannot be put before token ids. {SEND_TEXTS}")
    try:
        yield from map(encoder.unframed, request.inputs)
    except PromptError as error:
        raise PromptError(f"{error} {SEND_TEXTS}") from None
