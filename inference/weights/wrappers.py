"""Finds the model that generates text in a checkpoint, which may wrap it with others for images or sound."""

import re
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from transformers.models.auto import modeling_auto as auto

from inference.interface.errors import ModelError

SPEECH = {
    *auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    *auto.MODEL_FOR_CTC_MAPPING_NAMES,
    *auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
    *auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES,
    *auto.MODEL_FOR_TEXT_TO_SPECTROGRAM_MAPPING_NAMES,
}
GENERATING = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES}
# Where wrappers keep their text model: as transformers 4 saved it, as transformers 5 names it, and a mixture of both.
TEXT_MODEL = re.compile(r"^(model\.)?(language|text)_model\.((?P<head>(?=lm_head\.))|(model\.)*)")
TOWER = re.compile(r"(^|\.)(vision_model|vision_tower|visual)\.")


def require_text(config: Any) -> None:
    if config.model_type in SPEECH and not _is_wrapper(config):
        raise ModelError(f"{_name(config)} is a model for speech or sound, and speech is not supported")


def find_text_config(config: Any, stored_names: Iterable[str]) -> Any:
    """Returns `config` itself if it wraps nothing. `stored_names` are those that are known before the download."""
    if getattr(config, "is_encoder_decoder", False):
        raise ModelError(f"{_name(config)} has an encoder and a decoder, and Reins generates only with a decoder alone")
    if not _is_wrapper(config):
        return config
    text = deepcopy(config.text_config)
    text.dtype, text.architectures = config.dtype or text.dtype, config.architectures
    # Mistral's wrapper ties the head by default, though its checkpoints have one of their own.
    if getattr(config, "tie_word_embeddings", False) and not any("lm_head." in name for name in stored_names):
        text.tie_word_embeddings = True
    return text


def text_name(name: str) -> str:
    """The name that a wrapper's tensor has in the checkpoint of a text model."""
    return TEXT_MODEL.sub(lambda found: "model." if found["head"] is None else "", name)


def _is_wrapper(config: Any) -> bool:
    """A wrapper with its own code may compute anything, so it is run whole."""
    is_known = config.model_type in GENERATING and type(config).__module__.startswith("transformers.")
    return is_known and type(getattr(config, "text_config", None)) in auto.MODEL_FOR_CAUSAL_LM_MAPPING


def _name(config: Any) -> str:
    return (config.architectures or [config.model_type])[0]
