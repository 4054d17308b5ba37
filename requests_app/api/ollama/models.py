"""Ollama's routes that describe models. The operator chooses which are served, so none of them changes that."""

import hashlib
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from rest_framework.response import Response

from inference.interface.card import EMBED, GENERATE, UNKNOWN_LENGTH, ModelCard
from inference.text.formats import thinks
from requests_app.admission import catalog
from requests_app.api.base import ApiView
from requests_app.api.ollama.protocols import OllamaProtocol
from requests_app.api.ollama.views import ollama_operation
from requests_app.api.openai.models import describe_models
from requests_app.api.protocol import Json
from requests_app.api.schemas import INTEGER, OBJECT, TEXT, array, obj
from requests_app.api.validation import Body, ShortText
from requests_app.core.errors import ApiError
from requests_app.models import Process

VERSION = "0.24.0"  # of the Ollama whose API this is. Tools compare it, to decide which fields they may send
NEVER = "9999-01-01T00:00:00Z"  # `ollama ps` shows a time this far away as "Forever"
_DEFAULTS = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}  # Other options keep their names.
_LISTED = {"name": TEXT, "model": TEXT, "digest": TEXT, "size": INTEGER, "details": OBJECT}


class NameBody(Body):
    model: ShortText = ""
    name: ShortText = ""  # what older clients call it


class OllamaView(ApiView):
    protocol = OllamaProtocol

    def named_model(self) -> catalog.ServedModel:
        body = NameBody.read(self.read_body())
        model = catalog.resolve(body.model or body.name or None)
        catalog.require_allowed(self.caller, model.name)
        return model

    def listed(self) -> list[tuple[Json, catalog.ServedModel | None]]:
        """The entries of /v1/models. A model that has never loaded has no card yet."""
        served = {model.name: model for model in catalog.served()}
        return [(entry, served.get(entry["root"])) for entry in describe_models(self.request, self.caller)]


class VersionView(OllamaView):
    @ollama_operation("version", "Give the version of Ollama's API, and Reins' own", obj(version=TEXT, reins=TEXT))
    def get(self, request: Any) -> Response:
        return Response({"version": VERSION, "reins": version("django-reins")})


class TagsView(OllamaView):
    @ollama_operation("tags", "List the served models", obj(models=array(obj(**_LISTED, modified_at=TEXT))))
    def get(self, request: Any) -> Response:
        models = [
            _summary(entry["id"], model)
            | {"modified_at": datetime.fromtimestamp(entry["created"], UTC), "capabilities": _capabilities(model)}
            for entry, model in self.listed()
        ]
        return Response({"models": models})


class RunningView(OllamaView):
    @ollama_operation("ps", "List the loaded models", obj(models=array(obj(**_LISTED, expires_at=TEXT))))
    def get(self, request: Any) -> Response:
        on_gpu = set(Process.objects.serving().filter(device__startswith="cuda").values_list("revision", flat=True))
        models = [
            _summary(entry["id"], model)
            | {"expires_at": NEVER, "context_length": entry["max_model_len"] or 0}
            | {"size_vram": model.card.weight_bytes if model.revision_id in on_gpu else 0}
            for entry, model in self.listed()
            if model and entry["id"] == entry["root"] and entry["state"] in (Process.State.READY, "paused")
        ]
        return Response({"models": models})


class ShowView(OllamaView):
    @ollama_operation(
        "show",
        "Describe a model",
        obj(details=OBJECT, model_info=OBJECT, capabilities=array(TEXT), template=TEXT, parameters=TEXT),
        NameBody,
        {"model": "NAME"},
    )
    def post(self, request: Any) -> Response:
        card = (model := self.named_model()).card
        details = _details(model)
        sizes = {f"{details['family']}.{name}": details.get(name) for name in ("context_length", "embedding_length")}
        info = {"general.architecture": details["family"], "general.parameter_count": card.parameters} | sizes
        return Response(
            {
                "details": details,
                "model_info": {name: value for name, value in info.items() if value},
                "capabilities": _capabilities(model),
                "template": card.chat_template or "",
                "parameters": "\n".join(f"{_DEFAULTS.get(name, name)} {each}" for name, each in card.defaults.items()),
                "modelfile": f"FROM {model.name}\n",
                "modified_at": model.created_at,
            }
        )


class PullView(OllamaView):
    @ollama_operation("pull", "Check that a model is served", obj(status=TEXT), NameBody, {"model": "NAME"})
    def post(self, request: Any) -> Response:
        """Many tools pull their model before they call it, and `ollama run` pulls one that it does not find."""
        self.named_model()
        return Response({"status": "success"})


class UnsupportedView(OllamaView):
    def post(self, request: Any) -> Response:
        message = "Reins serves the models that its operator has chosen, and this API cannot change them."
        raise ApiError("unsupported_feature", message)

    delete = post


def _summary(name: str, model: catalog.ServedModel | None) -> Json:
    """Tools add the tag `latest` to a name that has none, and then look for that in the list."""
    tagged = name if ":" in name.rpartition("/")[2] else name + catalog.LATEST
    digest = hashlib.sha256(ascii((model.name, model.weights) if model else name).encode()).hexdigest()
    size = model.card.weight_bytes if model else 0
    return {"name": tagged, "model": tagged, "digest": digest, "size": size, "details": _details(model)}


def _details(model: catalog.ServedModel | None) -> Json:
    family = (model and model.card.architecture) or "unknown"
    details: Json = {"parent_model": "", "format": "", "family": family, "families": [family]}
    details |= {"parameter_size": "", "quantization_level": ""}
    if model is None:
        return details
    if count := model.card.parameters:
        details["parameter_size"] = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    if not model.card.forwards:
        details["quantization_level"] = model.weights.partition(", ")[2]  # See `describe_weights`.
    if model.card.max_length != UNKNOWN_LENGTH:
        details["context_length"] = model.card.max_length
    return details | ({"embedding_length": model.card.pooling.dimensions} if model.card.pooling else {})


def _capabilities(model: catalog.ServedModel | None) -> list[str]:
    if model is None:
        return []
    card: ModelCard = model.card
    # What a chat upstream can do is not known. `ollama run` would embed with it, or ask it to think, if told it could.
    if card.forwards:
        return ["completion", "tools", "vision"]
    found = {
        "completion": GENERATE in card.tasks,
        "tools": card.chat_template,
        "insert": GENERATE in card.tasks and model.encoder.infilling,
        "vision": card.images,
        "thinking": thinks(card),
        "embedding": EMBED in card.tasks,
    }
    return [name for name, has_it in found.items() if has_it]
