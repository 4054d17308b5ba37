"""Reads settings from environment variables and the data folder. A bad value is an error that names its variable."""

import ipaddress
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from django.core.exceptions import ImproperlyConfigured

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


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
