"""Refuses new weights whose config.json describes another model than the one that is running."""

import re
from pathlib import Path
from typing import Any

from inference.interface.errors import ModelError, cause_of
from inference.weights.quantization import Quantization, read_quantization

SAME_MODEL = "New weights must be for the same model. To serve another, restart the engine"
# The settings that change what a model computes, and that the shapes of its weights would not show.
COMPUTING = re.compile(r"rope|rotary|eps|(^|_)act|_heads|window|layer_types|multiplier|softcap|scal|top_?k|per_tok")


def require_same_model(folder: Path, configs: tuple[Any, Any], quantization: Quantization | None) -> None:
    """`configs` are those of the running checkpoint and of its text model. It runs no code of the folder's."""
    if not (folder / "config.json").is_file():
        return
    try:
        settings, _ = configs[0].get_config_dict(folder)
        kinds = {config.model_type: type(config) for config in configs}
        if (kind := kinds.get(settings["model_type"])) is None:
            raise ModelError(f"its model_type is {settings['model_type']}, not {configs[0].model_type}. {SAME_MODEL}")
        new = kind.from_dict(settings)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"its config.json cannot be read ({cause_of(error)})") from error
    stored = getattr(new, "quantization_config", None) or getattr(new.get_text_config(), "quantization_config", None)
    if (found := read_quantization(stored) if stored else None) != quantization:
        names = [each.name if each else "unquantized" for each in (found, quantization)]
        raise ModelError(f"it is stored otherwise ({names[0]}) than the running model ({names[1]}). {SAME_MODEL}")
    running, other = configs[1].to_dict(), new.get_text_config().to_dict()
    for name in filter(COMPUTING.search, sorted(running.keys() & other.keys())):
        if running[name] != other[name]:
            raise ModelError(f"its config.json has {name} {other[name]}, not {running[name]}. {SAME_MODEL}")
