"""Downloads a model's files from the Hugging Face hub, and says why that failed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

from huggingface_hub import (
    HfFileSystem,
    constants,
    errors,
    hf_hub_download,
    list_repo_files,
    model_info,
    snapshot_download,
)

from inference.interface.errors import ModelError


def download(model: str, revision: str | None, patterns: list[str], in_folders: bool = False) -> Path:
    """Returns the folder of the files, whose name is their commit. What the cache holds of a commit needs no hub."""
    # A model's other chat templates are in a folder.
    ignored = ["consolidated*", *(f"*/{each}" for each in patterns if not in_folders and each != "*.jinja")]
    fetch = partial(snapshot_download, model, allow_patterns=patterns, ignore_patterns=ignored)
    with _explained(model, revision):
        try:
            return Path(fetch(revision=revision))
        except errors.LocalEntryNotFoundError as error:
            reply = error.__cause__.response if isinstance(error.__cause__, errors.HfHubHTTPError) else None
            if reply is None or reply.status_code != 404 or "/tree/" not in str(reply.url):
                raise
        # A mirror can report a newer commit than it holds. Downloading one file reveals the commit that it does hold.
        return Path(fetch(revision=Path(hf_hub_download(model, "config.json", revision=revision)).parent.name))


def download_chosen(
    model: str, revision: str | None, choose: Callable[[list[str]], list[str]], check: Callable[[BinaryIO, str], None]
) -> tuple[str, list[Path]]:
    """Downloads the files that `choose` picks from a list of names. Returns their commit and their paths.

    As with `download`, what the cache holds of a commit needs no hub, and a branch falls back on the cache. Unless
    the cache has them, `check` first gets a stream of each file, with its name, and may refuse it.
    """
    cached = _cached(model, revision, choose)
    if cached and cached[0] == revision:
        return cached
    try:
        with _explained(model, revision):
            names = list_repo_files(model, revision=revision)
    except ModelError:
        if cached:
            return cached
        raise
    first, *others = choose(names)
    with _explained(model, revision):
        for name in [] if cached else [first, *others]:
            with HfFileSystem().open(f"{model}/{name}", revision=revision, block_size=0) as stream:
                check(stream, name)
        path = Path(hf_hub_download(model, first, revision=revision))
        commit = path.parents[first.count("/")].name
        return commit, [path, *(Path(hf_hub_download(model, name, revision=commit)) for name in others)]


def _cached(
    model: str, revision: str | None, choose: Callable[[list[str]], list[str]]
) -> tuple[str, list[Path]] | None:
    with suppress(ModelError, OSError, errors.HFValidationError):
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=[], local_files_only=True))
        paths = [folder / name for name in choose([path.relative_to(folder).as_posix() for path in folder.rglob("*")])]
        if all(path.is_file() for path in paths):
            return folder.name, paths
    return None


def require_reachable(model: str, revision: str | None) -> None:
    """When the hub does not answer, `download` quietly takes a branch to be where the cache last saw it."""
    with _explained(model, revision):
        model_info(model, revision=revision)


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except errors.HFValidationError as error:
        raise ModelError("it is neither a folder nor a Hugging Face model id") from error
    except errors.GatedRepoError as error:  # this is a kind of RepositoryNotFoundError
        cause = "the account has no access" if error.response.status_code == 403 else "no valid token was sent"
        raise ModelError(
            f"it is gated, and {cause}. Accept its licence at {_page(model)}, and set HF_TOKEN to a token of the "
            "account that accepted it"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError("it is not a folder, and Hugging Face has no such model, or it needs HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(
            f"it has no branch, tag or commit {revision or 'main'!r}; choose one with --revision"
        ) from error
    except Exception as error:
        what = f"its revision {revision!r}" if revision else "it"
        reason = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        raise ModelError(f"it is not a folder, and {what} could not be downloaded: {reason}") from error


def _page(model: str) -> str:
    """The model's page on the hub, without any password that HF_ENDPOINT holds."""
    endpoint = urlsplit(constants.ENDPOINT)
    return f"{endpoint.scheme}://{endpoint.netloc.rpartition('@')[2]}{endpoint.path}/{model}"
