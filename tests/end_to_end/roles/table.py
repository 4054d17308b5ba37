"""Who may use each route. Every `{name}` is something of the team red, and most belong to its member `owner`.

A role that ends in "login" has a session, and the others have a key. `boss` is red's admin, `rival` is another team's,
`teammate` is another member of red, `token` is one of the owner's browser tokens, and `clerk` is staff in no group.
"""

from typing import Any, NamedTuple

from tests.harness.site import FAKE_MODEL

KEYS = {"stranger", "teammate", "owner", "rival", "boss", "auditor", "operator"}
STAFF = {"clerk login", "auditor login", "operator login"}
CONSOLE = STAFF | {"rival login", "boss login"}
LOGINS = CONSOLE | {"owner login"}
CALLERS = KEYS | CONSOLE | {"token"}
ANYONE = CALLERS | LOGINS | {"nobody"}
NO_ONE = set()

ACCOUNTS = CALLERS - {"token"}
GENERATORS = KEYS | STAFF | {"token"}
OWNER, OWNER_LOGIN = {"owner"}, {"owner login"}
OPERATOR, AUDITOR, BOSS, RIVAL = ({name, f"{name} login"} for name in ("operator", "auditor", "boss", "rival"))
OVERSEERS = OPERATOR | AUDITOR
RED_VIEWERS, RED_MANAGERS = OVERSEERS | BOSS, OPERATOR | BOSS
VIEWERS, MANAGERS = RED_VIEWERS | RIVAL, RED_MANAGERS | RIVAL  # of something, if only of their own team

# No reply to anyone else may have red's texts, or its ids.
READ_TEXTS = OPERATOR | {"owner", "owner login"}
SEE_IDS = READ_TEXTS | RED_VIEWERS


class Row(NamedTuple):
    method: str
    path: str
    allowed: set[str]
    body: Any = None  # JSON for the API, and a form for a page


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
ITEMS = {"items": [{"role": "user", "content": "Hi"}]}
RERANK = {"query": "Hi", "documents": ["Hi"]}

API = [
    Row("POST", "/v1/chat/completions", GENERATORS, CHAT),
    Row("POST", "/inference/v1/generate", GENERATORS, {"token_ids": [5], "sampling_params": {"max_tokens": 1}}),
    Row("POST", "/v1/completions", GENERATORS, {"prompt": "Hi", "max_tokens": 1}),
    Row("POST", "/v1/messages", GENERATORS, CHAT),
    Row("POST", "/v1/responses", GENERATORS, {"input": "Hi", "max_output_tokens": 1}),
    Row("POST", "/v1/responses", OWNER, {"input": "Hi", "max_output_tokens": 1, "conversation": "{conversation}"}),
    Row("POST", "/api/requests/", GENERATORS, CHAT),
    Row("POST", "/api/chat", GENERATORS, CHAT | {"options": {"num_predict": 1}}),
    Row("POST", "/api/generate", GENERATORS, {"prompt": "Hi", "options": {"num_predict": 1}}),
    *(Row("GET", f"/api/{name}", CALLERS) for name in ("tags", "ps", "version")),
    *(Row("POST", f"/api/{name}", CALLERS, {"model": FAKE_MODEL}) for name in ("show", "pull", "copy")),
    Row("DELETE", "/api/delete", CALLERS, {"model": FAKE_MODEL}),
    # The model has no such task, so these get a 400 for whoever may call them.
    *(Row("POST", path, CALLERS, {"input": "Hi"}) for path in ("/v1/embeddings", "/api/embed", "/api/embeddings")),
    *(Row("POST", f"{prefix}/rerank", CALLERS, RERANK) for prefix in ("", "/v1", "/v2")),
    Row("POST", "/v1/messages/count_tokens", CALLERS, CHAT),
    *(Row("POST", f"{prefix}/tokenize", CALLERS, {"prompt": "Hi"}) for prefix in ("", "/v1")),
    *(Row("POST", f"{prefix}/detokenize", CALLERS, {"tokens": [5]}) for prefix in ("", "/v1")),
    *(Row("GET", path, CALLERS) for path in ("/v1/models", "/v1/models/{model}", "/tokenizer_info")),
    *(Row("GET", path, CALLERS) for path in ("/api/schema/", "/api/docs/")),
    *(Row("GET", path, ANYONE) for path in ("/health", "/health/live")),
    Row("POST", "/v1/responses/compact", CALLERS),
    Row("GET", "/v1/responses/{response}", OWNER | OPERATOR),
    Row("POST", "/v1/responses/{response}/cancel", OWNER | OPERATOR),  # Its reply has the texts.
    Row("DELETE", "/v1/responses/{response}", OWNER),
    Row("POST", "/v1/conversations", CALLERS, {}),
    Row("GET", "/v1/conversations/{conversation}", OWNER),
    Row("POST", "/v1/conversations/{conversation}", OWNER, {"metadata": {}}),
    Row("DELETE", "/v1/conversations/{conversation}", OWNER),
    Row("GET", "/v1/conversations/{conversation}/items", OWNER),
    Row("POST", "/v1/conversations/{conversation}/items", OWNER, ITEMS),
    Row("GET", "/v1/conversations/{conversation}/items/{item}", OWNER),
    Row("DELETE", "/v1/conversations/{conversation}/items/{item}", OWNER),
    Row("GET", "/v1/files", ACCOUNTS),
    Row("POST", "/v1/files", GENERATORS - {"token"}, {}),
    Row("GET", "/v1/files/{file}", OWNER | OVERSEERS),
    Row("GET", "/v1/files/{file}/content", OWNER | OWNER_LOGIN | OPERATOR),
    Row("DELETE", "/v1/files/{file}", OWNER | OPERATOR),
    Row("GET", "/v1/batches", ACCOUNTS),
    Row("POST", "/v1/batches", OWNER, {"input_file_id": "{file}", "endpoint": "/v1/completions"}),
    Row("GET", "/v1/batches/{batch}", OWNER | RED_VIEWERS),
    Row("POST", "/v1/batches/{batch}/cancel", OWNER | RED_MANAGERS),
    Row("GET", "/api/webhooks/", ACCOUNTS),
    Row("POST", "/api/webhooks/", ACCOUNTS, {"url": "{receiver}", "events": ["batch.expired"]}),
    Row("POST", "/api/webhooks/", RED_VIEWERS, {"url": "{receiver}", "events": ["batch.expired"], "team": "red"}),
    Row("POST", "/api/webhooks/", OVERSEERS, {"url": "{receiver}", "events": ["batch.expired"], "scope": "all"}),
    Row("POST", "/api/webhooks/", OVERSEERS, {"url": "{receiver}", "events": ["engine.lost"]}),
    Row("GET", "/api/webhooks/{webhook}/", OWNER | RED_VIEWERS),
    Row("DELETE", "/api/webhooks/{webhook}/", OWNER | RED_MANAGERS),
    Row("GET", "/api/webhooks/{webhook}/deliveries/", OWNER | RED_VIEWERS),
    Row("POST", "/api/webhooks/{webhook}/deliveries/{delivery}/resend/", OWNER | RED_MANAGERS),
    Row("GET", "/api/requests/", CALLERS),
    Row("GET", "/api/requests/?team=red&q={live}", CALLERS),
    Row("GET", "/api/requests/export.csv?texts=true", CALLERS),
    Row("GET", "/api/requests/export.jsonl?texts=true", CALLERS),
    Row("GET", "/api/rollouts/export.jsonl", CALLERS),
    Row("GET", "/api/requests/{request}/", OWNER | RED_VIEWERS),
    Row("POST", "/api/requests/{request}/abort/", OWNER | RED_MANAGERS),
    Row("POST", "/v1/abort_requests", CALLERS, {"stop_all": True, "dry_run": True}),
    Row("GET", "/api/usage/?group_by=key,end_user", CALLERS),
    Row("GET", "/api/usage/export.csv?group_by=key,end_user", CALLERS),
    Row("POST", "/api/tokens/", GENERATORS - {"token"}, {"end_user": "someone"}),
    *(Row("GET", path, OVERSEERS) for path in ("/api/engines/", "/api/pause/", "/api/audit/", "/metrics")),
    *(Row("GET", path, OVERSEERS) for path in ("/is_paused", "/is_sleeping", "/weight_info")),
    *(Row("POST", path, OPERATOR) for path in ("/resume", "/wake_up")),
    # These get a 400 for whoever may call them, since they would disturb the other rows.
    *(
        Row("POST", path, OPERATOR, {"no": "such field"})
        for path in ("/pause", "/sleep", "/reset_prefix_cache", "/update_weights_from_disk")
    ),
    *(Row("POST", f"/v1/{verb}_lora_adapter", OPERATOR, {}) for verb in ("load", "unload")),
    Row("GET", "/api/images/none", NO_ONE),  # The model takes no images. Their own tests say who may read one.
    Row("POST", "/api/pause/", OPERATOR, {"key": "{spare_key}"}),
    Row("POST", "/api/resume/", OPERATOR, {"key": "{spare_key}"}),
    Row("GET", "/api/keys/", VIEWERS),
    Row("POST", "/api/keys/", OPERATOR, {"user": "owner"}),
    Row("POST", "/api/keys/", RED_MANAGERS, {"user": "owner", "team": "red"}),
    Row("GET", "/api/keys/{spare_key}/", RED_VIEWERS),
    Row("PATCH", "/api/keys/{spare_key}/", RED_MANAGERS, {"name": "renamed"}),
    Row("DELETE", "/api/keys/{spare_key}/", RED_MANAGERS),
    Row("POST", "/api/keys/{spare_key}/revoke/", RED_MANAGERS, {"abort": True}),
    Row("GET", "/api/teams/", VIEWERS),
    Row("POST", "/api/teams/", OPERATOR, {"name": "{new_name}"}),
    Row("GET", "/api/teams/red/", RED_VIEWERS),
    Row("PATCH", "/api/teams/red/", RED_MANAGERS, {"admins": ["boss"]}),
    Row("PATCH", "/api/teams/{empty_team}/", OPERATOR, {"budget_per_month": "5"}),
    Row("DELETE", "/api/teams/{empty_team}/", OPERATOR),
    Row("GET", "/api/prices/", ACCOUNTS),
    Row("POST", "/api/prices/", OPERATOR, {"model": FAKE_MODEL, "input": "1", "output": "1"}),
    Row("DELETE", "/api/prices/{price}/", OPERATOR),
    Row("POST", "/api/erase/", OPERATOR, {"user": "owner", "dry_run": True}),
]

# Each row has the frame that means yes in place of a method, and the frame to send as its body.
WEBSOCKETS = [
    Row("accepted", "/ws/v1/generate", GENERATORS, {"type": "generate", "ref": "a"} | CHAT),
    Row("delta", "/ws/v1/generate", OWNER | OPERATOR, {"type": "attach", "id": "{request}"}),
    Row("response.created", "/v1/responses", GENERATORS, {"type": "response.create", "input": "Hi"}),
    Row("parts", "/ws/dashboard?page=dashboard", VIEWERS),
    Row("parts", "/ws/dashboard?page=requests", VIEWERS),
    Row("parts", "/ws/dashboard?page=notices", VIEWERS | LOGINS),
]


def pages(model, pk, listers, viewers, **others):
    """The pages that Django makes for a model. Nobody may add or delete, unless `others` has rows for that."""
    base = f"/admin/{model}/"
    given = {"add": (NO_ONE, NO_ONE, {}), "delete": (NO_ONE, NO_ONE, {"post": "yes"})} | others
    rows = [Row("GET", base, listers), Row("GET", f"{base}{pk}/", CONSOLE)]  # the second is only a redirect
    rows += [Row("GET", f"{base}{pk}/{name}/", viewers) for name in ("change", "history") if name not in given]
    for name, (asking, doing, form) in given.items():
        path = f"{base}add/" if name == "add" else f"{base}{pk}/{name}/"
        rows += [Row("GET", path, asking), Row("POST", path, doing, form)]
    return rows


def both(allowed, **form):
    """For a page that only those may open who may also send its form."""
    return allowed, allowed, form


def own_pages(model, pk, viewers=NO_ONE, **others):
    """The pages of what every user may have. The owner may do all, and `others` gives who else may."""
    actions = {name: both(allowed | OWNER_LOGIN) for name, allowed in others.items()}
    adding = {} if model == "delivery" else {"add": both(LOGINS)}
    return pages(f"requests_app/{model}", pk, LOGINS, viewers | OWNER_LOGIN, **adding | actions)


REQUESTS, YES = "/admin/requests_app/request/", {"confirmed": "yes"}
PAGES = [
    *(Row("GET", path, ANYONE) for path in ("/", "/playground/", "/admin/login/", "/static/reins/reins.js")),
    *(Row("GET", f"/admin/{path}", CONSOLE) for path in ("", "password_change/done/")),
    *(Row("GET", f"/admin/{path}", LOGINS) for path in ("password_change/", "jsi18n/")),
    *(Row("GET", f"/admin/{path}", NO_ONE) for path in ("autocomplete/", "r/1/1/", "missing/", "auth/")),
    Row("GET", "/admin/requests_app/", OVERSEERS),
    # These two take only a POST, which would end the role's session.
    *(Row("GET", path, ANYONE) for path in ("/admin/logout/", "/account/sign-out/")),
    Row("GET", "/admin/playground/", STAFF),
    Row("GET", "/account/", LOGINS),
    Row("GET", "/account/password/", LOGINS),
    Row("POST", "/account/revoke/", OWNER_LOGIN, {"key": "{spare_key}"}),
    # Accounts are for superusers, and for those who are given Django's own permissions.
    *pages("auth/user", "1", NO_ONE, NO_ONE),
    Row("GET", "/admin/auth/user/1/password/", NO_ONE),
    *pages("auth/group", "1", NO_ONE, NO_ONE),
    *pages("requests_app/identity", "1", NO_ONE, NO_ONE),
    *pages("requests_app/auditentry", "1", OVERSEERS, OVERSEERS),
    *pages("requests_app/engine", "{engine_pk}", OVERSEERS, OVERSEERS),
    *pages(
        "requests_app/pause", "{pause_pk}", OVERSEERS, OVERSEERS, add=both(OPERATOR, scope="key", name="{spare_key}")
    ),
    Row("POST", "/admin/requests_app/pause/resume/", OPERATOR, {"scope": "key", "name": "{spare_key}"}),
    *pages("requests_app/request", "{request}", VIEWERS, RED_VIEWERS, abort=both(RED_MANAGERS, **YES)),
    Row("GET", f"{REQUESTS}?team=red&stage=live", VIEWERS),
    Row("POST", f"{REQUESTS}?team=red", MANAGERS, {"action": "abort_selected", "select_across": "1"}),
    Row("GET", f"{REQUESTS}abort/?user=owner", MANAGERS),
    Row("GET", f"{REQUESTS}abort-all/", MANAGERS),
    Row("GET", f"{REQUESTS}then/?ended_after=2030-01-31", OVERSEERS),
    Row("GET", f"{REQUESTS}thread/?session=errand", RED_VIEWERS),
    Row("GET", "/admin/requests_app/tally/?group_by=key,end_user", VIEWERS),
    Row("GET", f"{REQUESTS}{{boss_response}}/delete-texts/", BOSS),
    *own_pages("batch", "{batch_pk}", RED_VIEWERS, cancel=RED_MANAGERS),
    *own_pages("file", "{file_pk}", OVERSEERS, delete=OPERATOR),
    *own_pages("webhook", "{webhook_pk}", RED_VIEWERS, remove=RED_MANAGERS),
    *own_pages("delivery", "{delivery_pk}", RED_VIEWERS, resend=RED_MANAGERS),
    *own_pages("conversation", "{conversation_pk}", append=NO_ONE, describe=NO_ONE, delete=NO_ONE),
    Row("GET", "/admin/requests_app/conversation/{conversation_pk}/remove/?item={item}", OWNER_LOGIN),
    Row("POST", "/admin/requests_app/apikey/token/", STAFF, {"end_user": "someone", "expires_in": 5}),
    *pages(
        "requests_app/apikey",
        "{spare_key}",
        VIEWERS,
        RED_VIEWERS,
        add=both(MANAGERS),
        change=(RED_VIEWERS, RED_MANAGERS, {"name": "renamed"}),
        revoke=both(RED_MANAGERS, **YES, abort="on"),
        clear=both(RED_MANAGERS),
    ),
    *pages(
        "requests_app/team",
        "{empty_team_pk}",
        VIEWERS,
        RED_VIEWERS,
        add=both(OPERATOR, name="{new_name}"),
        change=(RED_VIEWERS, RED_MANAGERS, {"members": "boss", "admins": "boss"}),
        delete=both(OPERATOR),
    ),
    *pages(
        "requests_app/price",
        "{price_pk}",
        VIEWERS,
        VIEWERS,
        add=both(OPERATOR, model=FAKE_MODEL, input="1", output="1"),
        change=both(OPERATOR, input="2", output="2"),
        delete=both(OPERATOR),
    ),
    *pages(
        "requests_app/modelcontrol",
        "1",
        OVERSEERS,
        OVERSEERS,
        **dict.fromkeys(("pause", "resume", "sleep", "wake", "reset", "update"), both(OPERATOR, note="too long" * 999)),
    ),
    *pages("requests_app/adapter", "{adapter_pk}", OVERSEERS, OVERSEERS, add=both(OPERATOR), unload=both(OPERATOR)),
    Row("POST", "/admin/requests_app/erasureunderway/", OPERATOR, {"kind": "user", "name": "owner"}),
]
