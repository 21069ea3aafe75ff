"""How the bytes of an image file become the RGB picture that a viewer shows.

Conversion and loading share this rule, so what passes the one is read alike by the other.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError, features

from shardload._base.memory import fresh

MAX_PIXELS = 178_956_970  # where Pillow stops too, unless a program has told it not to
#: Pillow knows more, but some of those start other programs, and few are ever trained on.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_PLUGINS = ("Jpeg", "Png", "WebP", "Bmp", "Gif", "Tiff", "Ppm", "Avif", "Jpeg2K")
#: For each EXIF orientation: whether to swap the axes, and then to mirror rows and columns.
TURNS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
#: The JPEG markers that a length follows. Past any other, we might read another size than libjpeg.
_SEGMENTS = {*range(0xC0, 0xD0), *range(0xDA, 0xFF)}
_PROGRESSIVE = 0xC2
_LEAST_SIDE = 16  # of a plain JPEG
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)


class BadPicture(Exception):
    """What is wrong with a file, worded to follow its name."""


@dataclass(frozen=True)
class Header:
    height: int  # as stored, before any turn
    width: int
    orientation: int

    def size(self, orientation: int | None = None) -> tuple[int, int]:
        """Height and width after a turn, by default the file's own."""
        swapped = TURNS[orientation or self.orientation][0]
        return (self.width, self.height) if swapped else (self.height, self.width)


def header(file: BinaryIO) -> Header:
    start = file.read(1 << 14)
    file.seek(0)
    # Pillow takes ten times as long, and is needed only for a turn in EXIF or XMP.
    if (size := plain_size(memoryview(start))) and b"Exif" not in start and b"tiff:" not in start:
        return Header(*size, 1)
    with opened(file) as image:
        return _header(image)


def check(data: bytes) -> Header:
    """Prove that the whole file decodes."""
    with opened(io.BytesIO(data)) as image:
        found = _header(image)
        image.draft(None, (1, 1))  # a JPEG is still read to its end, at a third of the cost
        as_rgb(image).load()
    return found


def decode(data: bytes | memoryview, orientation: int | None = None) -> np.ndarray:
    """uint8 of shape (height, width, 3), turned by `orientation` or else by the file's own."""
    with opened(io.BytesIO(data)) as image:
        swap, rows, columns = TURNS[orientation or _header(image).orientation]
        pixels = np.asarray(as_rgb(image))
    pixels = pixels.swapaxes(0, 1) if swap else pixels
    return pixels[:: -1 if rows else 1, :: -1 if columns else 1]


def upright(data: bytes | memoryview, orientation: int) -> Image.Image:
    """The same as a PIL image, for which no pixel need be copied."""
    if orientation != 1:
        return Image.fromarray(decode(data, orientation))
    with opened(io.BytesIO(data)) as image:
        (picture := as_rgb(image)).load()
    return picture


def decode_top(
    data: memoryview, frame: int, rows: int, room: np.ndarray | None = None
) -> np.ndarray:
    """Like `decode`, unturned, for a JPEG whose `frame` starts there, as `frames_of` finds it.

    It may end after `rows`, gets a channel of padding, and goes to the start of any `room`.
    `decode` holds the GIL while it parses the header, and copies the pixels out twice.
    """
    if not (frame and _has_turbo()):
        return decode(data, 1)
    (height, width), top = struct.unpack_from(">HH", data, frame + 5), data
    rows = max(_LEAST_SIDE, rows + 2)  # colours blend with the next pair's
    if rows < height and data[frame + 1] != _PROGRESSIVE:  # libjpeg skips what is left over
        struct.pack_into(">H", top := memoryview(bytearray(data)), frame + 5, height := rows)
    size = 4 * height * width
    pixels = fresh((size,), np.dtype(np.uint8)) if room is None else room[:size]
    with suppress(*DAMAGE):  # `decode` will name it
        image = Image.frombuffer("RGBX", (width, height), pixels, "raw", "RGBX", 0, 1)
        image.frombytes(top, "jpeg", "RGBX", "")
        if image.readonly:  # or else Pillow has written to a copy
            return pixels.reshape(height, width, 4)
    return decode(data, 1)


def plain_size(data: memoryview) -> tuple[int, int] | None:
    """Height and width, if this is the 8-bit grey or YCbCr JPEG that every decoder reads alike."""
    at, size = 2, None
    if data[:2] != b"\xff\xd8":
        return None
    while at + 20 < len(data) and data[at] == 0xFF and data[at + 1] in _SEGMENTS:
        marker = data[at + 1]
        if marker == 0xDA:  # the pixels start
            return size
        if marker == 0xEE and data[at + 4 : at + 9] == b"Adobe" and data[at + 15] != 1:
            return None
        if marker in (0xC0, 0xC1, _PROGRESSIVE):
            bits, height, width, channels, first = struct.unpack_from(">BHHBB", data, at + 4)
            sampling = bytes(data[at + 11 : at + 10 + 3 * channels : 3])
            plain = (
                bits == 8
                and min(height, width) >= _LEAST_SIDE
                and height * width <= MAX_PIXELS
                and first != ord("R")
                and sampling in (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")
            )
            size = (height, width) if plain else None
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None


@cache
def _has_turbo() -> bool:
    """With another libjpeg, asking for RGBX gives wrong pixels and no error."""
    return bool(features.check_feature("libjpeg_turbo"))


@cache
def _formats() -> list[str]:
    """`Image.init` would import all of Pillow's 50 plugins, and hold up the first batch."""
    for plugin in _PLUGINS:
        with suppress(ImportError):
            import_module(f"PIL.{plugin}ImagePlugin")
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def opened(file: BinaryIO) -> Iterator[Image.Image]:
    too_large = BadPicture(f"has more than the limit of {MAX_PIXELS:,} pixels")
    try:
        image = Image.open(file, formats=_formats())
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadPicture(f"is damaged, or is none of {', '.join(_formats())}") from None
    except DAMAGE as error:
        raise BadPicture(f"is damaged ({error})") from None


def _header(image: Image.Image) -> Header:
    if image.format == "TIFF":  # Pillow turns these by itself, as it loads them
        image.load()
        return Header(image.height, image.width, 1)
    try:
        # The base class's method, because PNG's decodes the whole picture to look behind it.
        orientation = Image.Image.getexif(image).get(0x0112)
    except DAMAGE:  # viewers show a picture whose EXIF is broken
        orientation = 1
    known = isinstance(orientation, int) and orientation in TURNS
    return Header(image.height, image.width, orientation if known and orientation else 1)


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip these to white
        values, white = np.asarray(image), 1 if image.mode == "F" else 65_535
        if not 0 <= values.min() <= values.max() <= white:
            raise BadPicture(f"has values outside 0 to {white:,}, so its brightness is undefined")
        image = Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
