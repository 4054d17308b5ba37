from django.apps import AppConfig
from django.db.models.signals import post_migrate


class RequestsConfig(AppConfig):
    name = "requests_app"
    verbose_name = "Inference"

    def ready(self) -> None:
        from requests_app.auth.callers import create_operators_group
        from requests_app.auth.roles import create_auditors_group, describe_permissions

        for receiver in create_operators_group, describe_permissions, create_auditors_group:
            post_migrate.connect(receiver, sender=self)
