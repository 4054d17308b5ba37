"""The key of each draw, which is the 8-byte BLAKE2b digest (RFC 7693) of "SEED/CHOICE/POSITION", less its last bit.

Calling hashlib for each row would take as long as all else that the host does to sample a step.
"""

import numpy as np
from numpy import ndarray

from inference.kernels.cpu.target import brief_entry, inlined

NAME_BYTES = 128  # one block of the hash
LONGEST_NAME = NAME_BYTES - 20  # which leaves room for any position

_INITIAL = np.array(
    [
        *(0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1),
        *(0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179),
    ],
    np.uint64,
)
_FIRST_WORD = _INITIAL[0] ^ np.uint64(0x01010008)  # the parameters: no key, and a digest of 8 bytes
_ROUNDS = (
    *("0123456789abcdef", "ea489fd61c02b753", "b8c052fdae367194", "7931dcbe265a40f8", "905724afe1bc683d"),
    *("2c6a0b834d75fe19", "c51fed4a0763928b", "db7ec13950f4862a", "6fe9b308c2d714a5", "a2847615fb9e3cd0"),
)
_WORD_ORDER = np.array([[int(digit, 16) for digit in order] for order in (*_ROUNDS, *_ROUNDS[:2])], np.uint8)


def keys_of(names: ndarray, name_lengths: ndarray, positions: ndarray) -> ndarray:
    """names: uint8 [rows, NAME_BYTES], each "SEED/CHOICE/" and then zeros. The positions are written into them."""
    digests = np.empty(len(names), np.uint64)
    _hash_rows(names, names.view("<u8"), name_lengths, positions, digests)
    return (digests.byteswap() >> np.uint64(1)).view(np.int64)


@inlined
def _rotate(word: np.uint64, bits: int) -> np.uint64:
    return (word >> np.uint64(bits)) | (word << np.uint64(64 - bits))


@inlined
def _mix(a: np.uint64, b: np.uint64, c: np.uint64, d: np.uint64, x: np.uint64, y: np.uint64) -> tuple[np.uint64, ...]:
    a += b + x
    d = _rotate(d ^ a, 32)
    c += d
    b = _rotate(b ^ c, 24)
    a += b + y
    d = _rotate(d ^ a, 16)
    c += d
    return a, _rotate(b ^ c, 63), c, d


@brief_entry
def _hash_rows(names: ndarray, words: ndarray, name_lengths: ndarray, positions: ndarray, digests: ndarray) -> None:
    for row in range(len(names)):
        position, length, power = positions[row], name_lengths[row] + 1, 10
        while power <= position:
            length, power = length + 1, power * 10
        for at in range(length - 1, name_lengths[row] - 1, -1):
            names[row, at], position = ord("0") + position % 10, position // 10
        block, start = words[row], _INITIAL
        a0, a1, a2, a3 = _FIRST_WORD, start[1], start[2], start[3]
        b0, b1, b2, b3 = start[4], start[5], start[6], start[7]
        c0, c1, c2, c3 = start[0], start[1], start[2], start[3]
        d0, d1, d2, d3 = start[4] ^ np.uint64(length), start[5], ~start[6], start[7]  # It is the last block.
        for order in _WORD_ORDER:
            a0, b0, c0, d0 = _mix(a0, b0, c0, d0, block[order[0]], block[order[1]])
            a1, b1, c1, d1 = _mix(a1, b1, c1, d1, block[order[2]], block[order[3]])
            a2, b2, c2, d2 = _mix(a2, b2, c2, d2, block[order[4]], block[order[5]])
            a3, b3, c3, d3 = _mix(a3, b3, c3, d3, block[order[6]], block[order[7]])
            a0, b1, c2, d3 = _mix(a0, b1, c2, d3, block[order[8]], block[order[9]])
            a1, b2, c3, d0 = _mix(a1, b2, c3, d0, block[order[10]], block[order[11]])
            a2, b3, c0, d1 = _mix(a2, b3, c0, d1, block[order[12]], block[order[13]])
            a3, b0, c1, d2 = _mix(a3, b0, c1, d2, block[order[14]], block[order[15]])
        digests[row] = _FIRST_WORD ^ a0 ^ c0
