"""Fields that Reins does not read go to a chat upstream as they are, unless they could undo what Reins controls.

On the way there, those of a message or a part ride on it under the key `carried`.
"""

import re
from collections.abc import Collection, Container
from typing import Any

from requests_app.core.errors import ApiError, quoted

Json = dict[str, Any]

# Names are compared as `_plain` gives them, since servers in Go match a name in any case, and Google's in either style.
_CONTROLLED = {
    "which model answers": re.compile(
        r"models?|model(name|id|list|group)|route|preset|engine|deployment(id|name)?|adapter(id|name)?"
        r"|lora(path|name|id|request)?|.*fallback.*|customllmprovider|userconfig|litellm.*|mock.*"
    ),
    "where a call goes, and with which key": re.compile(
        r"api(key|base|version)|baseurl|authorization|(extra)?(headers|query)|.*credentials|aws.*|debug"
        r"|kvtransferparams|bootstrap(host|port|room)"
    ),
    "who shares the upstream's cache": re.compile(r"cachesalt|extrakey|idslot|slotid|sessionparams|rid"),
    "the output's limit": re.compile(r"max(new|output|completion|gen)?(tokens?|len|length)(tosample)?|(n|num)predict"),
    "the number of outputs": re.compile(
        r"n|ncmpl|bestof|candidatecount|beamwidth|num(returnsequences|generations|beams|retries)|maxretries"
    ),
    "how the reply is sent and counted": re.compile(r"stream|streamoptions|includeusage|usage|responsefields"),
    "the input": re.compile(r"messages|prompt|contents|inputs?|inputids"),
}
# Some servers take their settings in an object.
_SETTINGS = re.compile(r"extrabody|options|parameters|generationconfig|samplingparams|nvext|google")
_MEDIA = re.compile(r"image|audio|video|file|document|media", re.IGNORECASE)
_ADDRESS = re.compile(r"(https?|ftp|file):|[a-z][a-z0-9+.-]{0,20}://|(/[\w.-]+)+\.\w+$", re.IGNORECASE)
_BLANKS = dict.fromkeys(range(33))  # which parsers of URLs leave out


def unknown(sent: Json, known: frozenset[str]) -> Json:
    """For a message, a part or a tool. Clients send back every field of their own types, so empty ones are absent."""
    if known.issuperset(sent):
        return {}
    return {name: value for name, value in sent.items() if name not in known and value not in (None, "", [], {})}


def passed_on(body: Json, understood: Collection[str], reserved: Container[str] = ()) -> Json:
    """The body's unknown fields. `reserved` has more names to refuse."""
    fields = {name: value for name, value in body.items() if name not in understood and value is not None}
    if fields.get("usage") == {"include": True}:  # OpenRouter's way to ask for what Reins always asks for
        del fields["usage"]
    spellings = {_plain(name): name for name in understood} if fields else {}
    for name, value in fields.items():
        if name in reserved:
            raise ApiError("unsupported_feature", f"`{name}` is not supported on this route. Leave it out.", name)
        if own := spellings.get(_plain(name)):
            raise ApiError("unknown_field", f"There is no field {quoted(name)}. Write it as `{own}`.", name)
        _require_uncontrolled(name, value, name)
    require_no_addresses(fields, None)
    return fields


def require_no_addresses(value: Any, param: str | None, is_media: bool = False) -> None:
    """An upstream would fetch such a URL, or open such a path, inside its own network."""
    if isinstance(value, list):
        for each in value:
            require_no_addresses(each, param, is_media)
    elif isinstance(value, dict):
        is_media = is_media or (isinstance(kind := value.get("type"), str) and bool(_MEDIA.search(kind)))
        for name, each in value.items():
            if not (isinstance(each, str) and name.endswith(("text", "title", "description"))):
                require_no_addresses(each, param or name, is_media or bool(_MEDIA.search(name)))
    elif is_media and isinstance(value, str) and _ADDRESS.match(value.translate(_BLANKS)[:300]):
        message = f"`{param}` names {quoted(value)} in a field that Reins does not fetch. Send it as a data URL."
        raise ApiError("unsupported_feature", message, param)


def _require_uncontrolled(name: str, value: Any, param: str) -> None:
    plain = _plain(name)
    for what, names in _CONTROLLED.items():
        if names.fullmatch(plain):
            message = f"`{param}` cannot be passed on, because Reins controls {what}. Leave it out."
            raise ApiError("unsupported_feature", message, param)
    if _SETTINGS.fullmatch(plain):
        if not isinstance(value, dict):
            raise ApiError("invalid_value", f"`{param}` must be an object.", param)
        for inner, each in value.items():
            if each is not None:
                _require_uncontrolled(inner, each, f"{param}.{inner}")


def _plain(name: str) -> str:
    return name[:100].casefold().replace("_", "").replace("-", "")
