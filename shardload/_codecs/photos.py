"""Image files in, uint8 RGB tensors on the device out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardload._codecs.stored import Jpeg, checked
from shardload._device.jpeg import gpu_decoder
from shardload._device.transfer import Transfer
from shardload._store import pictures
from shardload._turns import out_of_turn


def decode(files: Sequence[np.ndarray], orientations: Sequence[int], to: Transfer) -> list[Any]:
    """Tensors of shape (3, height, width), ready on the current stream; and any `Jpeg` left."""
    done: dict[int, torch.Tensor] = {}
    if to.device.type == "cuda" and to.decode == "auto":
        plain = [i for i, file in enumerate(files) if pictures.is_plain_jpeg(file.data)]
        with out_of_turn():
            some = [files[i] for i in plain]
            decoded = gpu_decoder.decode(some, to.device, to.decoder) if plain else []
        done = {i: image for i, image in zip(plain, decoded, strict=True) if image is not None}
    with checked(orientations):
        return [
            _turned(done[i], orientation) if i in done else _with_pillow(file, orientation, to)
            for i, (file, orientation) in enumerate(zip(files, orientations, strict=True))
        ]


def _with_pillow(file: np.ndarray, orientation: int, to: Transfer) -> torch.Tensor | Jpeg:
    size = pictures.plain_size(file.data) if orientation == 1 else None
    if size and to.leaves_jpegs:
        return Jpeg(file, (3, *size))
    with out_of_turn():
        pixels = (
            pictures.decode_plain(file.data) if size else pictures.decode(file.data, orientation)
        )
        planes = to.allocate((3, *pixels.shape[:2]), pixels.dtype)
        planes[...] = pixels.transpose(2, 0, 1)[:3]
    return to.send(planes)


def _turned(image: torch.Tensor, orientation: int) -> torch.Tensor:
    if orientation == 1:
        return image
    swap, *mirrors = pictures.TURNS[orientation]
    axes = [axis for axis, mirror in enumerate(mirrors, 1) if mirror]
    return (image.mT if swap else image).flip(axes).contiguous()
