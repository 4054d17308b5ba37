import django.db.models.deletion
import django.db.models.functions.datetime
from django.conf import settings
from django.db import migrations, models

import requests_app.models.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Request",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("public_id", requests_app.models.fields.AnyTextField(unique=True, verbose_name="id")),
                ("label", requests_app.models.fields.AnyTextField(null=True)),
                ("end_user", requests_app.models.fields.AnyTextField(null=True)),
                ("by_token", models.BooleanField(default=False)),
                ("batch", models.UUIDField(null=True)),
                ("model", requests_app.models.fields.AnyTextField(null=True)),
                (
                    "endpoint",
                    models.CharField(
                        choices=[("chat", "Chat"), ("completions", "Completions"), ("responses", "Responses")],
                        max_length=16,
                    ),
                ),
                (
                    "transport",
                    models.CharField(
                        choices=[("http", "HTTP"), ("sse", "SSE"), ("websocket", "Websocket")], max_length=16
                    ),
                ),
                ("background", models.BooleanField(default=False)),
                ("priority", models.IntegerField(default=0)),
                ("turn", models.PositiveBigIntegerField(default=0)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("completed", "Completed"),
                            ("aborted", "Aborted"),
                            ("failed", "Failed"),
                            ("rejected", "Rejected"),
                        ],
                        max_length=16,
                    ),
                ),
                ("attempts", models.PositiveIntegerField(default=0)),
                ("losses", models.PositiveIntegerField(default=0)),
                ("hold", models.CharField(max_length=32, null=True)),
                ("settled", models.BooleanField(default=False)),
                ("choice_count", models.PositiveIntegerField(default=0)),
                ("prompt_tokens", models.PositiveBigIntegerField(default=0)),
                ("cached_tokens", models.PositiveBigIntegerField(default=0)),
                ("completion_tokens", models.PositiveBigIntegerField(default=0)),
                ("pieces", models.PositiveBigIntegerField(default=0)),
                ("counts_estimated", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField()),
                ("deadline", models.DateTimeField(null=True)),
                ("started_at", models.DateTimeField(null=True)),
                ("first_token_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                ("blanked_at", models.DateTimeField(null=True)),
                (
                    "abort_reason",
                    models.CharField(
                        choices=[
                            ("requested", "Requested"),
                            ("disconnect", "Disconnect"),
                            ("timeout", "Timeout"),
                            ("shutdown", "Shutdown"),
                        ],
                        max_length=16,
                        null=True,
                    ),
                ),
                (
                    "abort_via",
                    models.CharField(
                        choices=[
                            ("api", "API"),
                            ("websocket", "Websocket"),
                            ("admin", "Admin"),
                            ("cli", "Shell"),
                            ("system", "System"),
                        ],
                        max_length=16,
                        null=True,
                    ),
                ),
                ("aborted_by", requests_app.models.fields.AnyTextField(null=True)),
                ("abort_note", requests_app.models.fields.AnyTextField(default="")),
                ("audit_id", models.CharField(max_length=40, null=True)),
                ("error", requests_app.models.fields.JsonTextField(null=True)),
                (
                    "aborter",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "permissions": [
                    ("view_request", "Can view everyone's requests, usage and metrics"),
                    ("view_text", "Can read everyone's prompts and outputs"),
                    ("abort_request", "Can abort any request"),
                ],
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ModelRevision",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", requests_app.models.fields.AnyTextField()),
                ("fingerprint", models.CharField(max_length=64)),
                ("card", requests_app.models.fields.JsonTextField()),
                ("tokenizer", models.BinaryField()),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("published_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Pause",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "scope",
                    models.CharField(
                        choices=[("all", "Everyone"), ("user", "User"), ("key", "Key"), ("engine", "Engine")],
                        max_length=16,
                    ),
                ),
                ("created_at", models.DateTimeField()),
                ("actor", requests_app.models.fields.AnyTextField()),
                ("note", requests_app.models.fields.AnyTextField(default="")),
            ],
            options={
                "permissions": [("pause", "Can pause and resume")],
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="Process",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("public_id", models.CharField(max_length=32, unique=True, verbose_name="id")),
                ("kind", models.CharField(choices=[("web", "Web"), ("engine", "Engine")], max_length=16)),
                (
                    "state",
                    models.CharField(
                        choices=[("loading", "Loading"), ("ready", "Ready"), ("stopping", "Stopping")], max_length=16
                    ),
                ),
                ("host", requests_app.models.fields.AnyTextField()),
                ("pid", models.PositiveIntegerField()),
                ("started_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                (
                    "beat_at",
                    models.DateTimeField(
                        db_default=django.db.models.functions.datetime.Now(),
                        db_index=True,
                        verbose_name="last heartbeat",
                    ),
                ),
                ("stopped_at", models.DateTimeField(null=True)),
                ("unable_since", models.DateTimeField(null=True)),
                ("model", requests_app.models.fields.AnyTextField(default="")),
                ("device", requests_app.models.fields.AnyTextField(default="")),
                ("details", requests_app.models.fields.AnyTextField(default="")),
                ("sequences", models.PositiveIntegerField(default=0)),
                ("kv_tokens_used", models.PositiveBigIntegerField(default=0, verbose_name="KV tokens used")),
                ("kv_tokens_total", models.PositiveBigIntegerField(default=0, verbose_name="KV tokens total")),
                ("tokens_per_second", models.FloatField(default=0)),
                ("token_gaps", requests_app.models.fields.JsonTextField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="PrunedDay",
            fields=[
                ("day", models.DateField(primary_key=True, serialize=False)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Reading",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("minute", models.PositiveIntegerField()),
                ("tokens", models.PositiveBigIntegerField(default=0)),
                ("first_tokens", models.PositiveIntegerField(default=0)),
                ("first_token_seconds", models.FloatField(default=0)),
                ("most_queued", models.PositiveIntegerField(default=0)),
                ("most_kv_share", models.FloatField(default=0)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Secret",
            fields=[
                ("name", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("value", models.TextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("by_end_user", models.BooleanField()),
                ("day", models.DateField()),
                ("key", models.CharField(max_length=32)),
                ("end_user", requests_app.models.fields.AnyTextField()),
                ("model", requests_app.models.fields.AnyTextField()),
                ("status", models.CharField(max_length=16)),
                ("requests", models.PositiveBigIntegerField()),
                ("prompt_tokens", models.PositiveBigIntegerField()),
                ("completion_tokens", models.PositiveBigIntegerField()),
            ],
            options={
                "verbose_name_plural": "usage",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="ApiKey",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("public_id", models.CharField(editable=False, max_length=32, unique=True, verbose_name="id")),
                ("name", models.CharField(help_text="What the key is for.", max_length=100)),
                ("digest", models.CharField(editable=False, max_length=64, unique=True)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "expires_at",
                    models.DateTimeField(blank=True, help_text="In UTC, as 2030-01-31 or 2030-01-31 18:00.", null=True),
                ),
                ("last_used_at", models.DateTimeField(editable=False, null=True)),
                ("revoked_at", models.DateTimeField(editable=False, null=True)),
                (
                    "max_live_requests",
                    models.PositiveIntegerField(blank=True, help_text="Queued and running together.", null=True),
                ),
                (
                    "requests_per_minute",
                    models.PositiveIntegerField(blank=True, help_text="In any 60 seconds.", null=True),
                ),
                (
                    "tokens_per_day",
                    models.PositiveBigIntegerField(blank=True, help_text="In and out, in a UTC day.", null=True),
                ),
                (
                    "min_priority",
                    models.IntegerField(blank=True, help_text="The lowest, so most urgent, it may ask for.", null=True),
                ),
                (
                    "user",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="api_keys",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "verbose_name": "API key",
                "permissions": [("revoke_apikey", "Can revoke API key")],
                "default_permissions": ("view", "add", "change"),
            },
        ),
        migrations.CreateModel(
            name="AuditEntry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("public_id", models.CharField(max_length=40, unique=True, verbose_name="id")),
                ("created_at", models.DateTimeField()),
                (
                    "action",
                    models.CharField(
                        choices=[
                            ("abort", "Abort"),
                            ("pause", "Pause"),
                            ("resume", "Resume"),
                            ("key_create", "Key created"),
                            ("key_change", "Key changed"),
                            ("key_revoke", "Key revoked"),
                            ("account_change", "User or group changed"),
                            ("export", "Export"),
                            ("prune_start", "Prune started"),
                            ("prune", "Prune ended"),
                        ],
                        max_length=32,
                    ),
                ),
                ("actor", requests_app.models.fields.AnyTextField()),
                (
                    "via",
                    models.CharField(
                        choices=[
                            ("api", "API"),
                            ("websocket", "Websocket"),
                            ("admin", "Admin"),
                            ("cli", "Shell"),
                            ("system", "System"),
                        ],
                        max_length=16,
                        verbose_name="door",
                    ),
                ),
                ("selector", requests_app.models.fields.JsonTextField()),
                ("note", requests_app.models.fields.AnyTextField(default="")),
                ("result", requests_app.models.fields.JsonTextField()),
                (
                    "key",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="requests_app.apikey",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "audit entries",
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="Body",
            fields=[
                (
                    "request",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="body",
                        serialize=False,
                        to="requests_app.request",
                    ),
                ),
                ("input", requests_app.models.fields.JsonTextField(null=True)),
                ("params", requests_app.models.fields.JsonTextField(null=True)),
                ("prompts", requests_app.models.fields.JsonTextField(null=True)),
                ("conversation", requests_app.models.fields.JsonTextField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="request",
            name="key",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="requests",
                to="requests_app.apikey",
            ),
        ),
        migrations.AddField(
            model_name="request",
            name="user",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="requests",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.CreateModel(
            name="BrowserToken",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("end_user", requests_app.models.fields.AnyTextField()),
                ("expires_at", models.DateTimeField(db_index=True)),
                (
                    "key",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="requests_app.apikey",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Choice",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("index", models.PositiveIntegerField()),
                ("completion_tokens", models.PositiveIntegerField(default=0)),
                ("pieces", models.PositiveIntegerField(default=0)),
                ("finish_reason", models.CharField(max_length=16, null=True)),
                ("held", requests_app.models.fields.AnyTextField(default="")),
                ("held_part", models.CharField(default="content", max_length=16)),
                (
                    "request",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="choices",
                        to="requests_app.request",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Chunk",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("first", models.PositiveIntegerField()),
                ("count", models.PositiveIntegerField()),
                ("data", requests_app.models.fields.JsonTextField()),
                (
                    "choice",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="chunks",
                        to="requests_app.choice",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Count",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=32)),
                ("model", requests_app.models.fields.AnyTextField()),
                ("part", models.CharField(max_length=64)),
                ("value", models.FloatField()),
            ],
            options={
                "default_permissions": (),
                "constraints": [models.UniqueConstraint(fields=("name", "model", "part"), name="count_is_unique")],
            },
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.DateTimeField()),
                ("kind", models.CharField(max_length=32)),
                ("cause", requests_app.models.fields.AnyTextField(null=True)),
                (
                    "request",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="events", to="requests_app.request"
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="IdempotencyKey",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("end_user", requests_app.models.fields.AnyTextField(default="")),
                ("key", requests_app.models.fields.AnyTextField()),
                ("fingerprint", models.CharField(max_length=64)),
                ("requests", requests_app.models.fields.JsonTextField()),
                ("used_at", models.DateTimeField(db_index=True)),
                (
                    "user",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="request",
            name="revision",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="requests_app.modelrevision",
            ),
        ),
        migrations.AddConstraint(
            model_name="modelrevision",
            constraint=models.UniqueConstraint(fields=("name", "fingerprint"), name="revision_is_unique"),
        ),
        migrations.AddField(
            model_name="pause",
            name="key",
            field=models.OneToOneField(
                null=True, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="requests_app.apikey"
            ),
        ),
        migrations.AddField(
            model_name="pause",
            name="user",
            field=models.OneToOneField(
                null=True, on_delete=django.db.models.deletion.CASCADE, related_name="+", to=settings.AUTH_USER_MODEL
            ),
        ),
        migrations.AddField(
            model_name="request",
            name="engine",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="requests_app.process",
            ),
        ),
        migrations.AddField(
            model_name="request",
            name="web",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="requests_app.process",
            ),
        ),
        migrations.AddField(
            model_name="process",
            name="revision",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="engines",
                to="requests_app.modelrevision",
            ),
        ),
        migrations.AddField(
            model_name="pause",
            name="engine",
            field=models.OneToOneField(
                null=True, on_delete=django.db.models.deletion.CASCADE, related_name="pause", to="requests_app.process"
            ),
        ),
        migrations.AddField(
            model_name="event",
            name="engine",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="requests_app.process",
            ),
        ),
        migrations.CreateModel(
            name="Engine",
            fields=[],
            options={
                "proxy": True,
                "default_permissions": ("view",),
                "indexes": [],
                "constraints": [],
            },
            bases=("requests_app.process",),
        ),
        migrations.AddField(
            model_name="reading",
            name="engine",
            field=models.ForeignKey(
                db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="requests_app.process"
            ),
        ),
        migrations.AddField(
            model_name="tally",
            name="user",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddIndex(
            model_name="auditentry",
            index=models.Index(fields=["created_at", "id"], name="audit_created"),
        ),
        migrations.AddConstraint(
            model_name="choice",
            constraint=models.UniqueConstraint(fields=("request", "index"), name="choice_is_unique"),
        ),
        migrations.AddConstraint(
            model_name="chunk",
            constraint=models.UniqueConstraint(fields=("choice", "first"), name="chunk_is_unique"),
        ),
        migrations.AddConstraint(
            model_name="idempotencykey",
            constraint=models.UniqueConstraint(fields=("user", "end_user", "key"), name="idempotency_key_is_unique"),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("engine", None), ("finished_at", None)),
                fields=["revision", "-losses", "priority", "turn", "id"],
                name="request_queued",
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("engine", None), ("finished_at", None)),
                fields=["user", "revision", "priority", "turn"],
                name="request_queued_by_user",
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("engine__isnull", False), ("finished_at", None)),
                fields=["engine"],
                name="request_running",
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("finished_at", None), ("web__isnull", False)),
                fields=["web", "hold"],
                name="request_held",
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(condition=models.Q(("finished_at", None)), fields=["deadline"], name="request_deadline"),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(condition=models.Q(("finished_at", None)), fields=["key"], name="request_live"),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("settled", False)), fields=["finished_at"], name="request_to_settle"
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("settled", False)), fields=["key", "created_at"], name="request_unsettled"
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("blanked_at", None), ("settled", True)),
                fields=["finished_at"],
                name="request_to_blank",
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(fields=["created_at", "id"], name="request_created"),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(fields=["user", "created_at", "id"], name="request_user"),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(fields=["key", "created_at", "id"], name="request_key"),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(fields=["model", "created_at", "id"], name="request_model"),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(fields=["status", "created_at", "id"], name="request_status"),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("label__isnull", False)), fields=["label", "created_at", "id"], name="request_label"
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("end_user__isnull", False)),
                fields=["end_user", "created_at", "id"],
                name="request_end_user",
            ),
        ),
        migrations.AddIndex(
            model_name="request",
            index=models.Index(
                condition=models.Q(("abort_reason__isnull", False)),
                fields=["abort_reason", "created_at", "id"],
                name="request_abort_reason",
            ),
        ),
        migrations.AddConstraint(
            model_name="request",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("finished_at", None), ("status__in", ("queued", "running"))),
                    models.Q(
                        ("finished_at__isnull", False), ("status__in", ("completed", "aborted", "failed", "rejected"))
                    ),
                    _connector="OR",
                ),
                name="request_ends_with_its_status",
            ),
        ),
        migrations.AddConstraint(
            model_name="request",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("engine", None), ("status", "queued")),
                    models.Q(("engine__isnull", False), ("started_at__isnull", False), ("status", "running")),
                    models.Q(("status__in", ("queued", "running")), _negated=True),
                    _connector="OR",
                ),
                name="request_runs_on_an_engine",
            ),
        ),
        migrations.AddConstraint(
            model_name="request",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("abort_reason__isnull", False), ("abort_via__isnull", False), ("status", "aborted")),
                    models.Q(
                        models.Q(("status", "aborted"), _negated=True), ("abort_reason", None), ("abort_via", None)
                    ),
                    _connector="OR",
                ),
                name="request_abort_has_a_cause",
            ),
        ),
        migrations.AddConstraint(
            model_name="request",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("status__in", ("failed", "rejected")), _negated=True),
                    ("error__isnull", False),
                    _connector="OR",
                ),
                name="request_failure_has_an_error",
            ),
        ),
        migrations.AddConstraint(
            model_name="request",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    ("status", "rejected"),
                    models.Q(("choice_count__gt", 0), ("revision__isnull", False)),
                    _connector="OR",
                ),
                name="request_admitted_has_work",
            ),
        ),
        migrations.AddIndex(
            model_name="process",
            index=models.Index(condition=models.Q(("stopped_at", None)), fields=["kind"], name="process_unstopped"),
        ),
        migrations.AddConstraint(
            model_name="pause",
            constraint=models.UniqueConstraint(
                condition=models.Q(("scope", "all")), fields=("scope",), name="pause_of_all"
            ),
        ),
        migrations.AddConstraint(
            model_name="reading",
            constraint=models.UniqueConstraint(fields=("minute", "engine"), name="reading_is_unique"),
        ),
        migrations.AddIndex(
            model_name="tally",
            index=models.Index(
                fields=["by_end_user", "end_user", "day", "requests", "prompt_tokens", "completion_tokens"],
                name="tally_end_user",
            ),
        ),
        migrations.AddConstraint(
            model_name="tally",
            constraint=models.UniqueConstraint(
                fields=("by_end_user", "day", "key", "user", "end_user", "model", "status"), name="tally_is_unique"
            ),
        ),
    ]
