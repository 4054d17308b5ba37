"""Removes from errors what may quote a user's texts: for logs, for readers without `view_text`, and for a prune.

The message of a failed request, and the cause of an event, start with Reins's own words. Whatever an upstream, a
library or the caller wrote must come after a colon or an opening quotation mark.
"""

import re
from typing import Any

WITHHELD = "withheld with the request's texts"

_QUOTE = re.compile(r""":|(?<!\w)['"]""")


def without_quotes(message: str) -> str:
    own_words, *rest = _QUOTE.split(message, maxsplit=1)
    return f"{own_words.rstrip()}: ({WITHHELD})" if rest else message


def redacted_error(status: str, error: dict[str, Any] | None) -> dict[str, Any] | None:
    """A rejected request's message can quote its body anywhere, so none of it is kept."""
    if error is None:
        return None
    message = f"The message is {WITHHELD}." if status == "rejected" else without_quotes(error["message"])
    return error | {"message": message}
