from django.urls import re_path

from requests_app.api import aborts, engines, exports, generation, keys, pauses, records, reports

# A redirect would lose a POST's body, so every route answers with or without its last slash.
urlpatterns = [
    re_path(r"^v1/chat/completions/?$", generation.ChatView.as_view()),
    re_path(r"^v1/completions/?$", generation.CompletionView.as_view()),
    re_path(r"^v1/models/?$", engines.ModelsView.as_view()),
    re_path(r"^v1/models/(?P<name>.+?)/?$", engines.ModelsView.as_view()),
    re_path(r"^v1/abort_requests/?$", aborts.AbortView.as_view()),
    re_path(r"^api/requests/?$", records.RequestsView.as_view()),
    re_path(r"^api/requests/export\.(?P<kind>csv|jsonl)/?$", exports.ExportView.as_view()),
    re_path(r"^api/requests/(?P<public_id>[^/]+)/?$", records.RecordView.as_view()),
    re_path(r"^api/requests/(?P<public_id>[^/]+)/abort/?$", records.RecordAbortView.as_view()),
    re_path(r"^api/engines/?$", engines.EnginesView.as_view()),
    re_path(r"^api/pause/?$", pauses.PauseView.as_view()),
    re_path(r"^api/resume/?$", pauses.ResumeView.as_view()),
    re_path(r"^api/keys/?$", keys.KeysView.as_view()),
    re_path(r"^api/keys/(?P<public_id>[^/]+)/?$", keys.KeyView.as_view()),
    re_path(r"^api/keys/(?P<public_id>[^/]+)/revoke/?$", keys.KeyRevokeView.as_view()),
    re_path(r"^api/tokens/?$", keys.TokensView.as_view()),
    re_path(r"^api/usage/?$", reports.UsageView.as_view()),
    re_path(r"^api/audit/?$", reports.AuditView.as_view()),
    re_path(r"^metrics/?$", reports.MetricsView.as_view()),
    re_path(r"^health/?$", engines.health),
    re_path(r"^health/live/?$", engines.live),
]
