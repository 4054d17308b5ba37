"""Reads the files of images. A web process reads only a file's header, and an engine decodes its pixels."""

import hashlib
from dataclasses import dataclass, field
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile as OpenImage
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from inference.interface.errors import PromptError

MOST_ASPECT_RATIO = 200  # Some processors refuse a thinner image, and others shrink it to nothing.
MOST_SCANS = 1000  # of a progressive JPEG, which usually has ten. Decoding passes over all pixels for each

# Only these decoders ever see a caller's bytes. Each is chosen by the file's start, whatever type was declared.
_FORMATS: dict[bytes, tuple[str, type[OpenImage]]] = {
    b"\xff\xd8\xff": ("image/jpeg", JpegImageFile),
    b"\x89PNG": ("image/png", PngImageFile),
    b"RIFF": ("image/webp", WebPImageFile),
    b"GIF8": ("image/gif", GifImageFile),
}
_TURNS = {  # by EXIF's orientation. Those from 5 on swap the width and the height
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ImageFile:
    digest: str
    media_type: str
    width: int  # once it is upright
    height: int
    size: int
    data: bytes | None = field(default=None, repr=False)  # None if it was found among the stored images


def inspect(data: bytes, most_pixels: int) -> ImageFile:
    """Raises a PromptError whose message continues "The image …"."""
    media_type, kind = _format_of(data)
    try:
        image = kind(BytesIO(data))
        width, height = image.size[::-1] if _orientation(image) >= 5 else image.size
        if kind is JpegImageFile and data.find(b"\xff\xd9", image.fp.tell() if image.fp else 0) < 0:
            raise EOFError
        image.verify()
    except Exception:  # Pillow raises errors of many kinds for damaged files.
        raise PromptError(f"is damaged or cut short, and cannot be read as {media_type}") from None
    if width * height > most_pixels:
        raise PromptError(f"has {width} by {height} pixels, and the limit is {most_pixels} pixels. Scale it down")
    if max(width, height) > MOST_ASPECT_RATIO * min(width, height):
        rule = f"one side may be at most {MOST_ASPECT_RATIO} times as long as the other"
        raise PromptError(f"has {width} by {height} pixels, and {rule}")
    if kind is JpegImageFile and data.count(b"\xff\xda") > MOST_SCANS:
        raise PromptError(f"is a progressive JPEG with more than the limit of {MOST_SCANS} scans")
    return ImageFile(hashlib.sha256(data).hexdigest(), media_type, width, height, len(data), data)


def decode(data: bytes) -> Image.Image:
    """The image in RGB, upright, and on white where it is transparent. Of an animation, it is the first frame."""
    image: Image.Image = _format_of(data)[1](BytesIO(data))
    turn = _TURNS.get(_orientation(image))
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to 8 bits, which leaves it white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info.clear()
    return image if turn is None else image.transpose(turn)


def _format_of(data: bytes) -> tuple[str, type[OpenImage]]:
    for start, found in _FORMATS.items():
        if data.startswith(start):
            return found
    raise PromptError("is not a JPEG, PNG, WebP or GIF file. Convert it to one of those")


def _orientation(image: Image.Image) -> int:
    """Viewers show an image whose EXIF is damaged as it is stored, and so does this."""
    try:
        # A PNG's own `getexif` would decode all of its pixels, to look for EXIF after them.
        found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return found if type(found) is int and found in _TURNS else 1
