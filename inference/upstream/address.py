"""Where an upstream's routes are, and the proxy that leads there."""

import re
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from inference.interface.errors import ModelError


class Address:
    """A route follows the URL's path, as in OpenAI's client. A path with no version may also stand for that and /v1."""

    def __init__(self, url: str) -> None:
        self._parts = parts = urlsplit(url)
        self.host, self.path, self.query = parts.hostname or "", parts.path.rstrip("/"), parts.query
        self.bases = [self.path] if re.search(r"/v\d", self.path) else [f"{self.path}/v1", self.path]  # likeliest first
        self.root = self.path.removesuffix("/v1")  # a server's own routes follow this
        self.proxy = self._find_proxy()

    def url(self, base: str, route: str) -> str:
        return self._parts._replace(path=f"{base}/{route.lstrip('/')}").geturl()

    def prefer(self, base: str, is_certain: bool = False) -> None:
        self.bases = [base] if is_certain else sorted(self.bases, key=base.__ne__)

    def _find_proxy(self) -> str | None:
        """aiohttp's own `trust_env` would also send the passwords of ~/.netrc."""
        scheme = self._parts.scheme
        is_local = scheme == "http" and re.fullmatch(r"localhost|127\.[0-9.]+|::1", self.host)
        if is_local or not (proxy := getproxies().get(scheme)) or proxy_bypass(self._parts.netloc):
            return None
        if "://" in proxy and not proxy.startswith(("http://", "https://")):
            raise ModelError(f"{scheme.upper()}_PROXY must start with http:// or https://.")
        return proxy if "://" in proxy else f"http://{proxy}"
