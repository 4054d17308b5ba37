"""Images in a conversation, which only a chat upstream takes.

The content of a message that has one is a list of texts and `image` parts. Any other message's is one text.
"""

import re
from typing import Any

from requests_app.core.errors import ApiError

Part = str | dict[str, Any]


def image(url: Any, detail: Any, param: str) -> dict[str, Any]:
    """An upstream might read a `file:` URL from its own disk, so only the web's and inline data are passed on."""
    if not (isinstance(url, str) and re.match("https?://|data:", url, re.IGNORECASE)):
        raise ApiError("unsupported_feature", f"`{param}` must give its image as an http, https or data URL.", param)
    return {"image_url": {"url": url} | ({"detail": detail} if isinstance(detail, str) else {}), "param": param}


def require_no_images(messages: list[dict[str, Any]]) -> None:
    for message in messages:
        for part in message["content"] if isinstance(message["content"], list) else ():
            if isinstance(part, dict):
                refusal = f"`{part['param']}` is an image; only text is supported by this model."
                raise ApiError("unsupported_feature", refusal, part["param"])
