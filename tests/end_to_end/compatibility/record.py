"""Runs a released commit, and keeps its databases and its public names for the compatibility tests."""

import os
import re
import subprocess
import tempfile
from argparse import ArgumentParser
from pathlib import Path

from benchmarks.models import tiny
from benchmarks.receiver import Receiver
from benchmarks.services import Postgres, Redis
from tests.end_to_end.compatibility import public_names, snapshots
from tests.end_to_end.compatibility.scenario import Scenario
from tests.harness.scripted_upstream import ScriptedUpstream
from tests.harness.site import Site

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    "{# Naming </think> marks the model as one that may think. #}"
)


def main():
    parser = ArgumentParser("python -m tests.end_to_end.compatibility.record", description=__doc__)
    parser.add_argument("commit", help="it must run on the packages that are installed now")
    commit = parser.parse_args().commit
    if "DATABASE_URL" in os.environ:
        parser.error("unset DATABASE_URL, since this starts a PostgreSQL server of its own")
    if not snapshots.MODEL.exists():
        save_model(snapshots.MODEL)
    with tempfile.TemporaryDirectory() as source, Postgres() as postgres, Redis() as redis:
        archive = subprocess.run(["git", "archive", commit], check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        record_names(source)
        record_database(source, snapshots.RELEASES / commit)
        record_database(source, snapshots.RELEASES / commit, DATABASE_URL=postgres.url(), REDIS_URL=redis.url())


def site_of(source, **variables):
    """A site whose processes run the code in the folder `source`."""
    # PYTHONSAFEPATH keeps the working directory, which holds today's code, off `sys.path`.
    variables |= {"PYTHONPATH": f"{source}:{source}/platform", "PYTHONSAFEPATH": "1"}
    site = Site(Path(tempfile.mkdtemp(dir=source)), cold=True, **variables)
    script = "import inference, reins, requests_app; print(inference.__file__, reins.__file__, requests_app.__file__)"
    paths = site.run("shell", "--verbosity=0", "--command", script).stdout.split()
    assert [Path(path).is_relative_to(source) for path in paths] == [True] * 3, paths
    return site


def record_names(source):
    manual = "\n".join(page.read_text() for page in Path(source).glob("docs/**/*.md"))
    with site_of(source, REINS_FUSED="0") as site:
        site.serve(str(snapshots.MODEL))
        variables = re.findall(r"\b(?:REINS_\w+|[A-Z]+_URL)\b", manual)
        public_names.add_to_list(public_names.collect(site, variables))


def record_database(source, folder, **variables):
    # With a long expiry the web process leaves the requests of the killed engines as they are: running.
    variables |= {"REINS_EXPIRY_SECONDS": "3600", "REINS_WEBHOOK_NETWORKS": "127.0.0.1/32"}
    with site_of(source, **variables) as site, ScriptedUpstream() as upstream, Receiver() as receiver:
        facts = Scenario(site, upstream, receiver).run()
        upstream.shutdown()
        assert "Traceback" not in site.log, site.log
    snapshots.save(site, folder, facts)


def save_model(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE)
    wrapped.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny("llama", **sizes, head_dim=16, vocab_size=len(tokens), max_position_embeddings=16384)
    model.half().save_pretrained(folder)


if __name__ == "__main__":
    main()
