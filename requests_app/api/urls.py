from typing import Any

from django.urls import URLPattern, re_path

from requests_app.api import generation
from requests_app.api.control import aborts, engines, exports, keys, pauses, records, reports
from requests_app.api.openai import tokenizing
from requests_app.api.openai.responses import views
from requests_app.api.openapi import views as openapi

ROUTES: dict[str, Any] = {
    "v1/chat/completions": generation.ChatView,
    "v1/completions": generation.CompletionView,
    "v1/responses": views.ResponsesView,
    "v1/responses/{id}": views.ResponseView,
    "v1/responses/{id}/cancel": views.CancelView,
    "v1/models": engines.ModelsView,
    "v1/models/{name}": engines.ModelsView,
    "v1/abort_requests": aborts.AbortView,
    "tokenize": tokenizing.TokenizeView,
    "detokenize": tokenizing.DetokenizeView,
    "tokenizer_info": tokenizing.TokenizerInfoView,
    "api/requests/": records.RequestsView,
    "api/requests/export.{kind}": exports.ExportView,
    "api/requests/{id}/": records.RecordView,
    "api/requests/{id}/abort/": records.RecordAbortView,
    "api/engines/": engines.EnginesView,
    "api/pause/": pauses.PauseView,
    "api/resume/": pauses.ResumeView,
    "api/keys/": keys.KeysView,
    "api/keys/{id}/": keys.KeyView,
    "api/keys/{id}/revoke/": keys.KeyRevokeView,
    "api/tokens/": keys.TokensView,
    "api/usage/": reports.UsageView,
    "api/audit/": reports.AuditView,
    "metrics": reports.MetricsView,
}


def _route(path: str, view: Any) -> URLPattern:
    """A redirect would lose a POST's body, so every route answers with or without its last slash."""
    parts = {"id": "(?P<public_id>[^/]+)", "name": "(?P<name>.+?)", "kind": "(?P<kind>csv|jsonl)"}
    return re_path("^" + path.rstrip("/").replace(".", r"\.").format(**parts) + "/?$", view)


urlpatterns = [
    *(_route(path, view.as_view()) for path, view in ROUTES.items()),
    *(_route(f"v1/{path}", ROUTES[path].as_view()) for path in ("tokenize", "detokenize")),
    _route("api/schema/", openapi.SchemaView.as_view()),
    _route("api/docs/", openapi.ViewerView.as_view()),
    _route("health", engines.health),
    _route("health/live", engines.live),
]
