from django.apps import AppConfig
from django.db.models.signals import post_migrate


class RequestsConfig(AppConfig):
    name = "requests_app"
    verbose_name = "Inference"

    def ready(self) -> None:
        from requests_app.auth.callers import create_operators_group

        post_migrate.connect(create_operators_group, sender=self)
