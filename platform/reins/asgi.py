"""The web process's routes by protocol. `reins web` serves them inside a ConnectionMiddleware."""

from channels.routing import ProtocolTypeRouter, URLRouter
from django.urls import re_path

from reins.server.handlers import HttpRouter
from requests_app.api.websocket.consumer import GenerateConsumer, NoSuchRouteConsumer
from requests_app.api.websocket.dashboard import DashboardConsumer

sockets = [
    re_path(r"^ws/v1/generate/?$", GenerateConsumer.as_asgi()),
    re_path(r"^ws/dashboard$", DashboardConsumer.as_asgi()),
    re_path("", NoSuchRouteConsumer.as_asgi()),
]
protocols = ProtocolTypeRouter({"http": HttpRouter(), "websocket": URLRouter(sockets)})
