"""Real chat templates, from the trl package. It is installed without its dependencies, so it is never imported."""

from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def path_of(name):
    return FOLDER / f"{name}.jinja"


def qwen_call(tool, **arguments):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function={tool}>\n{parameters}</function>\n</tool_call>"
