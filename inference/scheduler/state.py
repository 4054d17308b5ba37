"""The columns of a sequence's state. Those of all running sequences form one array, which a step works on at once.

To give sequences more state, add a column. Python runs for a single sequence only when it starts, computes a prompt,
fills a block or ends, and for a bias or a grammar. A test counts the calls.
"""

import numpy as np
from numpy import ndarray

SLOT = 0  # its row in the SequenceTable, or NO_SLOT while it does not run
START_NUMBER = 1  # It differs each time that any sequence starts, so it shows when a slot has a new sequence.
USER = 2  # a small number that stands for its owner while it runs
PROMPT_LENGTH = 3
LONGEST = 4  # the most tokens that it will compute
KNOWN = 5  # how many of its tokens the host has
LAST_TOKEN = 6  # the newest of those
PENDING = 7  # how many more have been sampled, and are still on the device
PENDING_ROW = 8  # the newest one's row in its step's logits
COMPUTED = 9  # how many tokens have their keys and values in the cache
IS_READY = 10  # Its next token can be sampled. Until then, its last token is not computed.
RAN_AT = 11  # the step in which it last sampled
ROOM = 12  # up to this many tokens, it needs nothing more of the cache's managers
ROPE_OFFSET = 13  # what is added to its positions to find their angles
RECENT = 14  # how many of its known tokens are only in the table
DUE = 15  # once this many tokens are known, they must be turned into text
ENDINGS = 16  # the classes of the tokens that may end it, as `inference.text.endings` defines them
ACCEPTED_AT = 17  # when its newest token reached the host, in monotonic nanoseconds
COLUMNS = 18

NO_SLOT = -1
NO_STATE = np.zeros((0, COLUMNS), np.int64)


def lengths(state: ndarray) -> ndarray:
    """`Sequence.length` for each row."""
    return np.minimum(state[:, KNOWN] + state[:, PENDING], state[:, LONGEST])


def newest_tokens(state: ndarray) -> ndarray:
    """Each row's newest token. -1 - i stands for the token that the previous step samples from its row i."""
    return np.where(state[:, PENDING], -1 - state[:, PENDING_ROW], state[:, LAST_TOKEN])
