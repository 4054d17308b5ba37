from typing import Any

from django.urls import URLPattern, re_path

from requests_app.api import aborts, health
from requests_app.api.anthropic import views as anthropic
from requests_app.api.batches import files
from requests_app.api.batches import views as batches
from requests_app.api.control import (
    adapters,
    engines,
    erasure,
    exports,
    images,
    keys,
    pauses,
    records,
    reports,
    teams,
    training,
    webhooks,
)
from requests_app.api.ollama import models as ollama_models
from requests_app.api.ollama import views as ollama
from requests_app.api.openai import choices, models, tokens
from requests_app.api.openai.conversations import views as conversations
from requests_app.api.openai.responses import views as responses
from requests_app.api.openapi import views as openapi
from requests_app.api.pooling import views as pooling

# The routes that the OpenAPI document describes, under its tags.
ROUTES: dict[str, dict[str, Any]] = {
    "Generating": {
        "v1/chat/completions": choices.ChatView,
        "v1/completions": choices.CompletionView,
        "inference/v1/generate": tokens.TokensView,
        "v1/responses": responses.ResponsesView,
        "v1/responses/{id}": responses.ResponseView,
        "v1/responses/{id}/cancel": responses.CancelView,
        "v1/conversations": conversations.ConversationsView,
        "v1/conversations/{id}": conversations.ConversationView,
        "v1/conversations/{id}/items": conversations.ItemsView,
        "v1/conversations/{id}/items/{item_id}": conversations.ItemView,
        "v1/messages": anthropic.MessagesView,
        "v1/messages/count_tokens": anthropic.CountTokensView,
        "v1/embeddings": pooling.EmbeddingsView,
        "v1/rerank": pooling.RerankView,
        "v1/models": models.ModelsView,
        "v1/models/{name}": models.ModelView,
        "tokenize": models.TokenizeView,
        "detokenize": models.DetokenizeView,
        "tokenizer_info": models.TokenizerInfoView,
    },
    "Ollama": {
        "api/chat": ollama.ChatView,
        "api/generate": ollama.GenerateView,
        "api/embed": ollama.EmbedView,
        "api/embeddings": ollama.EmbeddingsView,
        "api/tags": ollama_models.TagsView,
        "api/show": ollama_models.ShowView,
        "api/ps": ollama_models.RunningView,
        "api/pull": ollama_models.PullView,
        "api/version": ollama_models.VersionView,
    },
    "Batches and webhooks": {
        "v1/files": files.FilesView,
        "v1/files/{id}": files.FileView,
        "v1/files/{id}/content": files.FileContentView,
        "v1/batches": batches.BatchesView,
        "v1/batches/{id}": batches.BatchView,
        "v1/batches/{id}/cancel": batches.BatchCancelView,
        "api/webhooks/": webhooks.WebhooksView,
        "api/webhooks/{id}/": webhooks.WebhookView,
        "api/webhooks/{id}/deliveries/": webhooks.DeliveriesView,
        "api/webhooks/{id}/deliveries/{name}/resend/": webhooks.ResendView,
    },
    "The record": {
        "api/requests/": records.RequestsView,
        "api/requests/export.{kind}": exports.ExportView,
        "api/rollouts/export.jsonl": exports.RolloutExportView,
        "api/requests/{id}/": records.RecordView,
        "api/requests/{id}/abort/": records.RecordAbortView,
        "api/images/{id}": images.ImageView,
        "v1/abort_requests": aborts.AbortView,
        "api/usage/": reports.UsageView,
        "api/usage/export.{kind}": exports.UsageExportView,
        "api/tokens/": keys.TokensView,
    },
    "Training": {
        "pause": training.PauseView,
        "resume": training.ResumeView,
        "is_paused": training.IsPausedView,
        "update_weights_from_disk": training.UpdateView,
        "weight_info": training.WeightInfoView,
        "sleep": training.SleepView,
        "wake_up": training.WakeView,
        "is_sleeping": training.IsSleepingView,
        "reset_prefix_cache": training.ResetView,
    },
    "Operating": {
        "api/engines/": engines.EnginesView,
        "api/pause/": pauses.PauseView,
        "api/resume/": pauses.ResumeView,
        "v1/load_lora_adapter": adapters.LoadView,
        "v1/unload_lora_adapter": adapters.UnloadView,
        "api/keys/": keys.KeysView,
        "api/keys/{id}/": keys.KeyView,
        "api/keys/{id}/revoke/": keys.KeyRevokeView,
        "api/teams/": teams.TeamsView,
        "api/teams/{id}/": teams.TeamView,
        "api/prices/": teams.PricesView,
        "api/prices/{name}/": teams.PriceView,
        "api/erase/": erasure.EraseView,
        "api/audit/": reports.AuditView,
        "metrics": reports.MetricsView,
    },
}


def _route(path: str, view: Any) -> URLPattern:
    """A redirect would lose a POST's body, so every route answers with or without its last slash."""
    parts = {"id": "(?P<public_id>[^/]+)", "name": "(?P<name>.+?)", "kind": "(?P<kind>csv|jsonl)"}
    parts["item_id"] = "(?P<item_id>[^/]+)"
    return re_path("^" + path.rstrip("/").replace(".", r"\.").format(**parts) + "/?$", view)


urlpatterns = [
    _route("v1/responses/(?P<name>compact|input_tokens)", responses.UnsupportedView.as_view()),
    *(_route(path, view.as_view()) for views in ROUTES.values() for path, view in views.items()),
    _route("api/(?:create|copy|push|delete)", ollama_models.UnsupportedView.as_view()),
    _route("v2/rerank", pooling.RerankView.as_view()),
    _route("rerank", pooling.RerankView.as_view()),
    _route("v1/tokenize", models.TokenizeView.as_view()),
    _route("v1/detokenize", models.DetokenizeView.as_view()),
    _route("api/schema/", openapi.SchemaView.as_view(routes=ROUTES)),
    _route("api/docs/", openapi.ViewerView.as_view()),
    _route("health", health.ready),
    _route("health/live", health.live),
]
