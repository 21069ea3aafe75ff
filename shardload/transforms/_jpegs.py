"""Scaling photos on the CPU as they are decoded, one by one, so that each stays in its cache."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from shardload._codecs.stored import Jpeg
from shardload.transforms._images import Images
from shardload.transforms._pixels import Style, reframed


def scaled(
    photos: Sequence[Jpeg | torch.Tensor],
    windows: np.ndarray,
    outputs: np.ndarray,
    style: Style,
    one_size: bool,
) -> Images:
    """All are RGB bytes, and each window lies inside its photo."""
    shapes = [(3, *output) for output in outputs.tolist()]
    batch = np.empty((len(shapes), *shapes[0]), np.uint8) if one_size else None
    results = [np.empty(shape, np.uint8) for shape in shapes] if batch is None else list(batch)
    for photo, window, result in zip(photos, windows, results, strict=True):
        size = list(result.shape[1:])
        if isinstance(photo, Jpeg):
            result[...] = _scaled(photo.window(*window.tolist()), size, style.interpolation)
        else:
            result[...] = reframed(photo[None], window[None], size, style)[0].numpy()
    return [*map(torch.from_numpy, results)] if batch is None else torch.from_numpy(batch)


def _scaled(pixels: np.ndarray, size: list[int], mode: str) -> np.ndarray:
    """torch scales with the channels last, and its own copies to and from that layout take longer
    than scaling. NumPy makes the views, since each of torch's hands over the GIL."""
    packed = np.ascontiguousarray(pixels).reshape(1, *pixels.shape)
    batch = torch.from_numpy(packed.transpose(0, 3, 1, 2))
    if size[1] == 1:  # without AVX2, torch gets a single column wrong in that layout
        batch = batch.contiguous()
    return functional.interpolate(batch, size, mode=mode, antialias=True).numpy()[0, :3]
