from corsheaders import middleware
from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import patch_vary_headers


class CorsMiddleware(middleware.CorsMiddleware):
    """Allows whatever headers a preflight asks for, since each client library adds its own."""

    def add_response_headers(self, request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
        super().add_response_headers(request, response)
        asked = request.headers.get("Access-Control-Request-Headers")
        if asked and "Access-Control-Allow-Headers" in response:
            response["Access-Control-Allow-Headers"] = asked
            patch_vary_headers(response, ["Access-Control-Request-Headers"])
        return response
