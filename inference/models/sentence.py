"""Reads the files in which sentence-transformers says how a model embeds or reranks."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import normalizers
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from inference.interface.card import EMBED, GENERATE, RERANK, ModelCard, PoolingCard
from inference.interface.errors import ModelError
from inference.interface.options import EngineOptions
from inference.models import checkpoint, hub

# Each pooling mode by its older key, in the order in which several are joined.
MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU")
# Settings of the Transformer module that would change its output, and that Reins does not apply.
UNAPPLIED = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
    *("config_args", "config_kwargs"),
)
# Arguments of `from_pretrained` that say where a model is, and that sentence-transformers overrides.
PLACE_ARGUMENTS = {"subfolder", "token", "cache_dir", "revision", "local_files_only", "trust_remote_code"}
# Arguments of `from_pretrained` that say only how to load or run a model.
HARMLESS_ARGUMENTS = {
    *("dtype", "torch_dtype", "attn_implementation", "device_map", "low_cpu_mem_usage", "add_pooling_layer"),
    *("use_safetensors", "safe_serialization"),
}
_MODULES, _MODEL = "modules.json", "config_sentence_transformers.json"
_FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"  # early releases' file names


@dataclass
class Recipe:
    """How a transformer's output for one text becomes its vector or its score."""

    task: str
    dimensions: int
    modes: list[str] = field(default_factory=list)
    pools_prompt: bool = True
    stages: list[Callable[[Tensor], Tensor]] = field(default_factory=list)  # They run in float32, on the CPU.
    is_normalized: bool = False
    files: list[Path] = field(default_factory=list)  # the files that the recipe was read from

    def pool(self, states: Tensor, skipped: int) -> Tensor:
        """`states` is [tokens, hidden]. The first `skipped` are a prompt's."""
        kept, pooled = states[skipped:] if skipped < len(states) else states[-1:], []
        for mode in self.modes:
            match mode:
                case "cls" | "lasttoken":
                    pooled.append(kept[0 if mode == "cls" else -1].float())
                case "max":
                    pooled.append(kept.amax(dim=0).float())
                case "weightedmean":
                    weights = torch.arange(len(states) - len(kept), len(states), device=kept.device) + 1.0
                    pooled.append(weights @ kept.float() / weights.sum())
                case _:
                    pooled.append(kept.sum(dim=0, dtype=torch.float32) / len(kept) ** (1 if mode == "mean" else 0.5))
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled)

    def finish(self, pooled: Tensor) -> Tensor:
        pooled = pooled.float().cpu()
        for stage in self.stages:
            pooled = stage(pooled)
        return pooled


def task_of(folder: Path, options: EngineOptions) -> str:
    if options.task:
        return options.task
    kinds = [kind for kind, _ in _modules(folder)]
    [architecture, *_] = _read(folder / "config.json").get("architectures") or [""]
    if architecture.endswith("ForSequenceClassification") and "Pooling" not in kinds:
        return RERANK
    return EMBED if kinds else GENERATE


def fetch_modules(model: str, folder: Path) -> None:
    """Adds the folders of the modules to what `checkpoint.locate` has downloaded."""
    names = "*.json", *checkpoint.WEIGHT_FILES
    patterns = [f"{path}/{name}" for _, path in _modules(folder) if path for name in names]
    if patterns and (commit := checkpoint.commit_of(model, folder)):
        hub.download(model, commit, patterns, in_folders=True)


def read_recipe(folder: Path, config: Any, task: str) -> Recipe:
    settings, modules = _read(file := _settings_file(folder)), _modules(folder)
    unapplied = [name for name in UNAPPLIED if settings.get(name)]
    unapplied += sorted(_arguments(settings, "model_args", "model_kwargs").keys() - HARMLESS_ARGUMENTS)
    if unapplied := unapplied + [name for name in settings.get("modality_config", {}) if name == "message"]:
        raise ModelError(f"its {file.name} sets `{unapplied[0]}`, which Reins does not apply")
    kinds = [kind for kind, _ in modules]
    start = ["Transformer"] if task == RERANK else ["Transformer", "Pooling"]
    later = set(kinds[len(start) :]) - ({"Dense", "Normalize", "Dropout"} if task == EMBED else set())
    if kinds and (kinds[: len(start)] != start or later):
        raise ModelError(f"Reins cannot {task} with its modules, which are {', '.join(kinds)}")
    recipe = _for_reranking(folder, config) if task == RERANK else _for_embedding(folder, config, modules)
    recipe.files += [path for name in (_MODULES, _MODEL, file.name) if (path := folder / name).is_file()]
    return recipe


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    """The arguments with which sentence-transformers loads the tokenizer."""
    return _arguments(_read(_settings_file(folder)), "tokenizer_args", "processor_kwargs")


def describe(folder: Path, config: Any, wrapper: Any, recipe: Recipe, options: EngineOptions) -> ModelCard:
    """Returns the model's card. It also makes the tokenizer lower-case its texts, if the model asks for that."""
    settings, model = _read(_settings_file(folder)), _read(folder / _MODEL)
    if settings.get("do_lower_case"):
        tokenizer = wrapper.backend_tokenizer
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])])
    most = max(0, getattr(config, "max_position_embeddings", 0)) or wrapper.model_max_length
    if config.model_type in ("roberta", "xlm-roberta", "camembert", "mpnet"):  # their positions start after padding's
        most -= config.pad_token_id + 1
    own = tokenizer_settings(folder).get("model_max_length") or settings.get("max_seq_length")
    length = options.max_model_len or min(most, own or wrapper.model_max_length)
    if length > min(most, 2**20):
        cause = f"--max-model-len is {length}, but the model has {most} positions"
        raise ModelError(cause if options.max_model_len else "it gives no length for its inputs; pass --max-model-len")
    prompts = {name: text for name, text in (model.get("prompts") or {}).items() if isinstance(text, str)}
    if (default := model.get("default_prompt_name")) and default not in prompts:
        raise ModelError(f"its {_MODEL} has no prompt {default!r}, which it names as the default")
    pooling = PoolingCard(recipe.dimensions, prompts, default, recipe.pools_prompt, wrapper.truncation_side == "left")
    special = {name: text for name, text in wrapper.special_tokens_map.items() if isinstance(text, str)}
    size, kind = config.get_text_config().vocab_size, config.model_type
    return ModelCard(length, size, [], {}, None, special, [recipe.task], pooling=pooling, architecture=kind)


def _for_reranking(folder: Path, config: Any) -> Recipe:
    if config.num_labels != 1:
        raise ModelError(f"it sorts texts into {config.num_labels} classes, and a reranker gives one score")
    names = (
        _read(folder / _MODEL).get("activation_fn"),
        (getattr(config, "sentence_transformers", None) or {}).get("activation_fn"),
        getattr(config, "sbert_ce_default_activation_function", None),
    )
    return Recipe(RERANK, 1, stages=[_activation(next(filter(None, names), "torch.nn.Sigmoid"))])


def _for_embedding(folder: Path, config: Any, modules: list[tuple[str, str]]) -> Recipe:
    """The recipe of an embedding model. One with no modules gets the mean of its tokens."""
    recipe = Recipe(EMBED, config.get_text_config().hidden_size, ["mean"])
    for kind, path in modules[1:]:
        recipe.is_normalized = kind == "Normalize" or (recipe.is_normalized and kind == "Dropout")
        if kind == "Normalize":
            recipe.stages.append(F.normalize)
        elif kind != "Dropout":
            if not (file := folder / path / "config.json").is_file():
                raise ModelError(f"it lacks {path}/config.json, which its {_MODULES} names")
            recipe.files.append(file)
            (_add_pooling if kind == "Pooling" else _add_dense)(recipe, _read(file), file.parent)
    if dimensions := _read(folder / _MODEL).get("truncate_dim"):
        recipe.dimensions = min(recipe.dimensions, dimensions)
        recipe.stages.append(lambda vectors: vectors[:, :dimensions])
    return recipe


def _add_pooling(recipe: Recipe, settings: dict[str, Any], folder: Path) -> None:
    modes = settings.get("pooling_mode") or [mode for key, mode in MODES.items() if settings.get(f"pooling_mode_{key}")]
    recipe.modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := set(recipe.modes) - set(MODES.values()):
        raise ModelError(f"{folder.name} has the pooling mode {min(unknown)!r}, which Reins does not know")
    recipe.pools_prompt = settings.get("include_prompt", True)
    recipe.dimensions *= len(recipe.modes)


def _add_dense(recipe: Recipe, settings: dict[str, Any], folder: Path) -> None:
    if settings.get("use_residual") or settings.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise ModelError(f"{folder.name} is not a plain layer on the pooled vector")
    if not (files := checkpoint.weight_files(folder)):
        raise ModelError(f"{folder.name} has no weights")
    tensors = {name: tensor.float() for name, tensor in load_state_dict(str(files[0])).items()}
    weight = tensors["linear.weight"]
    activation = _activation(settings.get("activation_function", "torch.nn.Tanh"))
    recipe.stages += [partial(F.linear, weight=weight, bias=tensors.get("linear.bias")), activation]
    recipe.dimensions = len(weight)
    recipe.files.append(files[0])


def _activation(path: str) -> Callable[[Tensor], Tensor]:
    """The path is never imported, as that would run code that the model's files choose."""
    if not path.startswith("torch.nn.") or (name := path.rpartition(".")[2]) not in ACTIVATIONS:
        raise ModelError(f"it has the activation {path}, and Reins has only {', '.join(ACTIVATIONS)}")
    return getattr(torch.nn, name)()


def _settings_file(folder: Path) -> Path:
    """The path of the Transformer module's settings. The file need not exist."""
    paths = [folder / f"sentence_{family}_config.json" for family in _FAMILIES]
    return next(filter(_read, paths), paths[0])


def _arguments(settings: dict[str, Any], older_key: str, key: str) -> dict[str, Any]:
    found = settings.get(older_key, settings.get(key)) or {}
    return {name: value for name, value in found.items() if name not in PLACE_ARGUMENTS}


def _modules(folder: Path) -> list[tuple[str, str]]:
    """The class and the folder of each of the model's modules. A class from another package keeps its whole name."""
    found = [(module["type"], module["path"]) for module in _read(folder / _MODULES)]
    return [(kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, at) for kind, at in found]


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ModelError(f"its {path.name} is not valid JSON: {error}") from None
