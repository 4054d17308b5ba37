from django.http import HttpRequest, HttpResponse

from requests_app import catalog
from requests_app.admin.doors import render


def playground(http: HttpRequest) -> HttpResponse:
    models = [(model.name, "chat" in model.encoder.card.features) for model in catalog.served()]
    return render(http, "playground", title="Playground", models=models)
