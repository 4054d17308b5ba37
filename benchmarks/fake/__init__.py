"""A fake engine backend, for tests that need a real `reins` process but no real model.

To use it, add `fake.variables()` to the environment of `reins engine` or `reins serve`:

    with Deployment(folder, **fake.variables()) as deployment:
        deployment.start_engine("any-name", "--max-sequences=4")

The variables put `benchmarks/sabotage` on PYTHONPATH, and its `sitecustomize.py` puts the fake in the place of the
local backend. To plant a fault as well, merge the two: `fake.variables() | sabotage("poison")`. An engine with
`--upstream` is not affected, and `FAKE_ENGINE=""` gives one process the real local backend again.

The scheduler, the block pool, the output processor, the tokenizer and the chat template (SmolLM2's) are real. Only the
model is fake, so nothing here imports torch, transformers or Numba.

- `--model` can be any name. It stands for the weights, so another name gives another fingerprint. An absolute
  path fails to load for as long as it does not exist, and keeps loading while it has a file `downloading`.
- `--max-model-len`, `--max-sequences` and `--kv-cache-tokens` work. The defaults are 131,072, 64 and 131,072.
- A step takes at least 5 ms and computes up to 256 prompt tokens.
- Each token is a space and a lower-case word. It depends on the tokens before it and, unless the temperature is 0, on
  the seed, the choice and the position. So a resumed request continues exactly as it would have.
- An output ends by itself some time after its 48th token, unless `ignore_eos` or `min_tokens` prevents that.
- The token with the highest positive `logit_bias` always wins, and a token with a negative one is avoided.
- A request with the seed `RESTING_SEED` stays running, but gets its later tokens only beside other requests.
- An adapter's or an update's safetensors file can have any bytes, on which the tokens then depend too. It is refused if
  they start with `misfit`.
- A model that has `vision` in its name takes images. Each has 40 tokens, and the output depends on its bytes.
- A schema is followed, and logprobs have the right shape. Penalties, truncation and `allowed_token_ids` are ignored.
- A prompt that has a `script` in it gets the script's reply, as far as a grammar allows that.
- The tokenizer is indexed for the first schema, and not at start-up, so that schema pauses all streams for a moment.
"""

import json
from functools import cache
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT_MARKER = "<filename>"  # one of its special tokens
RESTING_SEED = 2**31 - 7


@cache
def tokenizer_folder() -> Path:
    from inference.models.checkpoint import locate  # not at the top, since engines need not import huggingface_hub

    return locate(TOKENIZER, with_weights=False)


def script(*replies: str | None) -> str:
    """Text for a prompt. The next reply is given after each tool's result that follows it, and None never ends."""
    return f"{SCRIPT_MARKER}{json.dumps(replies).encode().hex()}."


def variables() -> dict[str, str]:
    return {"PYTHONPATH": str(Path(__file__).parents[1] / "sabotage"), "FAKE_ENGINE": str(tokenizer_folder())}
