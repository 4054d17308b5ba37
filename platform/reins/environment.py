"""Reads settings from environment variables and the data folder. A bad value is an error that names its variable."""

import ipaddress
import json
import logging
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import platformdirs
from django.core.exceptions import ImproperlyConfigured

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_OTLP_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}  # the last part of each protocol's module name

log = logging.getLogger(__name__)


def flag(name: str, default: bool) -> bool:
    text = os.environ.get(name, "").strip().lower()
    if text and text not in _BOOLEANS:
        raise ImproperlyConfigured(f"{name} must be 1 or 0, not {text!r}.")
    return _BOOLEANS.get(text, default)


def seconds(name: str, default: float, least: float = 0.1, most: int = 86_400) -> float:
    text = os.environ.get(name) or str(default)
    with suppress(ValueError):
        if least <= float(text) <= most:
            return float(text)
    raise ImproperlyConfigured(f"{name} must be a number of seconds from {least:g} to {most}, not {text!r}.")


def optional_seconds(name: str, least: float) -> float | None:
    return seconds(name, least, least, most=10 * 365 * 86_400) if os.environ.get(name) else None


def count(name: str, default: int, most: int = 2**31 - 1) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if text.isdecimal() and len(text) < 19 and 1 <= int(text) <= most:
        return int(text)
    raise ImproperlyConfigured(f"{name} must be a whole number from 1 to {most}, not {text!r}.")


def token(name: str) -> str:
    text = os.environ.get(name, "").strip()
    if not (text.isascii() and text.isprintable()):
        raise ImproperlyConfigured(f"{name} must be printable ASCII.")  # the value is a secret, so it is not shown
    return text


def words(name: str) -> list[str]:
    return os.environ.get(name, "").replace(",", " ").split()


def phrase(name: str, default: str) -> str:
    return os.environ.get(name, "").strip() or default


def phrases(name: str) -> list[str]:
    """A list whose items may have spaces in them."""
    return [item.strip() for item in os.environ.get(name, "").split(",") if item.strip()]


def header_name(name: str) -> str:
    """The header's values are recorded, so it may not be one that has credentials. Names with `_` are never read."""
    text = phrase(name, "")
    if not re.fullmatch("[A-Za-z0-9-]*", text):
        raise ImproperlyConfigured(
            f"{name} must be a header's name, made of letters, digits and hyphens, not {text!r}."
        )
    if text.lower() in ("authorization", "x-api-key", "cookie", "sec-websocket-protocol"):
        raise ImproperlyConfigured(f"{name} cannot be {text}, since that would put secrets into the records.")
    return text


def mapping(name: str) -> dict[str, list[str]]:
    """Reads `a=x,a=y,b=z`, or the JSON `{"a": ["x", "y"], "b": "z"}`, in which a name may have any character."""
    text, found = phrase(name, ""), dict[str, list[str]]()
    error = ImproperlyConfigured(
        f'{name} must list pairs such as llm-admins=Operators, or be JSON such as {{"llm-admins": "Operators"}}, '
        f"not {text!r}."
    )
    if text.startswith("{"):
        try:
            given = json.loads(text)
        except ValueError:
            raise error from None
        pairs = [[key, each] for key, value in given.items() for each in (value if type(value) is list else [value])]
    else:
        pairs = [[part.strip() for part in item.split("=")] for item in phrases(name)]
    for pair in pairs:
        if len(pair) != 2 or not all(isinstance(part, str) and part for part in pair):
            raise error
        found.setdefault(pair[0], []).append(pair[1])
    return found


def secure_url(name: str) -> str:
    """Secrets travel to this URL, so plain HTTP is allowed only on this machine."""
    if not (text := phrase(name, "")):
        return ""
    with suppress(ValueError):
        url = urlsplit(text)
        is_plain = url.hostname and url.port != 0 and not (url.query or url.fragment or url.username)
        if is_plain and (url.scheme == "https" or (url.scheme == "http" and _is_loopback(url.hostname or ""))):
            return text
    raise ImproperlyConfigured(f"{name} must be an https:// URL with no query, or an http:// URL of this machine.")


def _is_loopback(host: str) -> bool:
    return host == "localhost" or ipaddress.ip_address(host).is_loopback


def require_sign_on(**given: str) -> None:
    """Checks that single sign-on has all of the variables that it needs, and its libraries, or that it is off."""
    present, missing = [name for name in given if given[name]], [name for name in given if not given[name]]
    if present and missing:
        raise ImproperlyConfigured(f"{present[0]} is set, so single sign-on also needs {' and '.join(missing)}.")
    if present and not _has_modules("authlib", "requests"):
        raise ImproperlyConfigured(_needs_extra(present[0], "sign-on"))


def tracing_protocol() -> str:
    """The OTLP protocol that the standard OTEL_ variables ask for, or "" if tracing is off."""
    switches = "OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"
    switch = next((name for name in switches if phrase(name, "")), None)
    exporter = phrase("OTEL_TRACES_EXPORTER", "otlp").lower()
    if not switch or exporter == "none" or phrase("OTEL_SDK_DISABLED", "").lower() == "true":
        return ""
    variable = f"OTEL_EXPORTER_OTLP_{'TRACES_' if phrase('OTEL_EXPORTER_OTLP_TRACES_PROTOCOL', '') else ''}PROTOCOL"
    protocol = phrase(variable, "http/protobuf").lower()
    if exporter != "otlp":
        problem = f"OTEL_TRACES_EXPORTER must be otlp or none, not {exporter!r}."
    elif protocol not in _OTLP_EXPORTERS:
        problem = f"{variable} must be http/protobuf or grpc, not {protocol!r}."
    elif not _has_modules("opentelemetry.sdk", f"opentelemetry.exporter.otlp.proto.{_OTLP_EXPORTERS[protocol]}"):
        problem = _needs_extra(switch, "tracing")
    else:
        return protocol
    if switch != "OTEL_EXPORTER_OTLP_ENDPOINT":
        raise ImproperlyConfigured(problem)
    # A platform may set this one variable for every program that it runs, so it is no reason to stop.
    log.warning("Tracing is off. %s OTEL_TRACES_EXPORTER=none silences this warning.", problem)
    return ""


def _has_modules(*names: str) -> bool:
    try:
        return all(map(find_spec, names))
    except ModuleNotFoundError:  # a parent package is missing
        return False


def _needs_extra(variable: str, extra: str) -> str:
    install = f"pip install -c constraints.txt '.[{extra}]'"
    return f"{variable} is set, but Reins was installed without its extra `{extra}`. Run `{install}` in the clone."


def networks(name: str) -> list[str]:
    for network in (found := words(name)):
        try:
            ipaddress.ip_network(network)
        except ValueError as error:
            raise ImproperlyConfigured(f"{name} must list networks such as 10.0.0.0/8: {error}.") from None
    return found


def origins(name: str) -> list[str]:
    found = [origin.rstrip("/") for origin in words(name)]
    for origin in found:
        if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/?#]+", origin):
            raise ImproperlyConfigured(f"{name} must list origins such as https://app.example.com, not {origin!r}.")
    return found


def path_prefix(name: str) -> str:
    """Gives "/llm" for `llm`, `/llm` and `/llm/`, and "" for none."""
    text = os.environ.get(name, "").strip()
    segments = text.removeprefix("/").removesuffix("/").split("/") if text not in ("", "/") else []
    if not all(re.fullmatch(r"[A-Za-z0-9._~-]+", each) and each.strip(".") for each in segments):
        raise ImproperlyConfigured(
            f"{name} must be a path such as /llm, made of letters, digits and the characters -._~, not {text!r}."
        )
    return "".join(f"/{each}" for each in segments)


@contextmanager
def data_folder_errors(action: str) -> Iterator[None]:
    """Turns an OSError into a message that says what Reins needs of its data folder."""
    try:
        yield
    except OSError as error:
        raise ImproperlyConfigured(
            f"Cannot {action}: {error.strerror or error}. Set REINS_DATA_DIR to a writable folder on a local "
            "file system that has hard links, file locks and Unix sockets."
        ) from error


def data_folder() -> Path:
    folder = Path(os.environ.get("REINS_DATA_DIR") or platformdirs.user_data_dir("reins")).expanduser().absolute()
    with data_folder_errors(f"create {folder}"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Libraries cache models and compiled kernels under the home folder. If that is read-only, they use this one.
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home() raises for a user with no name)
    if not os.access(home, os.W_OK):
        os.environ.setdefault("NUMBA_CACHE_DIR", str(folder / "cache/numba"))
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "cache/triton"))
        if not os.access(home / ".cache", os.R_OK):  # otherwise it may have models that were downloaded beforehand
            os.environ.setdefault("XDG_CACHE_HOME", str(folder / "cache"))
    return folder


def private_file(path: Path, content: str = "") -> Path:
    """Creates a file that only its owner can read, unless it exists. Racing processes all get the same whole file."""
    with data_folder_errors(f"write {path}"), suppress(FileExistsError):
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary:
                temporary.write(content)
                temporary.flush()
                os.fsync(temporary.fileno())
                os.link(temporary.name, path)  # a rename would replace another process's file
    return path


def secret_key(folder: Path) -> str:
    return os.environ.get("REINS_SECRET_KEY") or private_file(folder / "secret", secrets.token_urlsafe(50)).read_text()


def is_generated_key(key: str, folder: Path) -> bool:
    return (folder / "secret").exists() and key == (folder / "secret").read_text()
