from django.http import HttpRequest, HttpResponse

from requests_app.admin.pages import render
from requests_app.admission import catalog


def playground(http: HttpRequest) -> HttpResponse:
    models = [(model.name, "chat" in model.encoder.card.features) for model in catalog.served()]
    return render(http, "playground", title="Playground", models=models)
