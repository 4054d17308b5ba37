"""Which tokens an image of a given size takes in a prompt.

Each model's processor decides that as it resizes the image, but importing one would import torch. So its arithmetic is
here too, down to the order of the roundings. An engine checks the count against the rows that the tower gives.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from inference.interface.images import AREA, GRID, LOW_DETAIL_SIDE, LOW_DETAIL_TOKENS, ROWS, SQUARE, TILES, ImageCard


class Layout(NamedTuple):
    text: str  # It has the card's `token` once for each run of that token.
    runs: list[int]  # their lengths
    columns: int = 0  # as in PromptImage


def lay_out(card: ImageCard, width: int, height: int, is_low_detail: bool) -> Layout:
    return _LAYOUTS[card.layout](card, width, height, **numbers_for(card, is_low_detail))


def numbers_for(card: ImageCard, is_low_detail: bool) -> dict[str, int]:
    """The settings of the processor for this detail."""
    if not is_low_detail:
        return card.numbers
    most = {"splits": 0, "longest_side": LOW_DETAIL_SIDE, "most_tokens": LOW_DETAIL_TOKENS}
    most |= dict.fromkeys(["least_pixels", "most_pixels"], LOW_DETAIL_SIDE**2)
    return {name: min(value, most.get(name, value)) for name, value in card.numbers.items()}


def _tiles(card: ImageCard, width: int, height: int, splits: int, scaled_side: int, side: int, tokens: int) -> Layout:
    """SmolVLM's: the image is scaled and cut into square tiles, and one more tile has all of it."""
    width, height = _with_longest(width, height, lambda longest: scaled_side)
    width, height = (width, max(1, height + height % 2)) if width >= height else (max(1, width + width % 2), height)
    width, height = _with_longest(width, height, lambda longest: math.ceil(longest / side) * side)
    columns, rows = math.ceil(width / side), math.ceil(height / side)
    whole = f"{card.opener}<global-img>{card.token}{card.closer}"
    if not splits or max(rows, columns) == 1:
        return Layout(whole, [tokens])
    lines = (
        "".join(f"{card.opener}<row_{row + 1}_col_{column + 1}>{card.token}" for column in range(columns))
        for row in range(rows)
    )
    return Layout("\n".join([*lines, "", whole]), [tokens] * (rows * columns + 1))


def _with_longest(width: int, height: int, choose: Callable[[int], int]) -> tuple[int, int]:
    ratio, longest = width / height, choose(max(width, height))
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)


def _grid(card: ImageCard, width: int, height: int, side: int, least_pixels: int, most_pixels: int) -> Layout:
    """Qwen's: a token for each square of the image, which is scaled only if it has too many pixels or too few."""
    columns, rows = round(width / side), round(height / side)
    if columns * rows * side**2 > most_pixels:
        shrinking = math.sqrt(width * height / most_pixels)
        columns, rows = (max(1, math.floor(length / shrinking / side)) for length in (width, height))
    elif columns * rows * side**2 < least_pixels:
        growth = math.sqrt(least_pixels / (width * height))
        columns, rows = (math.ceil(length * growth / side) for length in (width, height))
    return Layout(card.token, [columns * rows], columns)


def _rows(card: ImageCard, width: int, height: int, side: int, longest_side: int) -> Layout:
    """Mistral's: a token for each square, and a break after each row of them."""
    shrinking = max(1, width / longest_side, height / longest_side)
    columns, rows = (math.ceil(math.floor(length / shrinking) / side) for length in (width, height))
    return Layout("[IMG_BREAK]".join([card.token] * rows) + card.closer, [columns] * rows)


def _square(card: ImageCard, width: int, height: int, tokens: int) -> Layout:
    """Gemma 3's: every image is stretched to the same square."""
    return Layout(f"\n\n{card.opener}{card.token}{card.closer}\n\n", [tokens])


def _area(card: ImageCard, width: int, height: int, side: int, most_tokens: int) -> Layout:
    """Gemma 4's: the image keeps its shape, and is scaled until it nearly fills a number of squares."""
    growth = math.sqrt(most_tokens * side**2 / (width * height))
    columns, rows = (math.floor(growth * length / side) for length in (width, height))
    tokens = columns * rows or min(max(width, height) // min(width, height), most_tokens)
    return Layout(f"{card.opener}{card.token}{card.closer}", [tokens])


_LAYOUTS: dict[str, Callable[..., Layout]] = {TILES: _tiles, GRID: _grid, ROWS: _rows, SQUARE: _square, AREA: _area}
