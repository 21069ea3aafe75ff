"""Transforms that change each value on its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardload._errors import UsageError
from shardload._memory import fresh
from shardload.transforms._base import Draws, tiles
from shardload.transforms._images import ImageTransform, Targets, beside, sizes_of

BYTE_UNITS = (
    "{} has a mean above 1, but uint8 pictures are scaled to [0, 1] first. Divide the mean and"
    " std by 255; ds.stats() gives them in the stored units."
)


class ToFloat(ImageTransform):
    """Integers of 8 or 16 bits are divided by their type's maximum: uint8 lands in [0, 1]."""

    def __init__(self, dtype: torch.dtype = torch.float32, scale: bool = True) -> None:
        super().__init__()
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise UsageError(f"ToFloat's dtype is {dtype!r}; expected one such as torch.float32.")
        self.dtype, self.scale = dtype, scale

    def on_batch(self, batch: Any, draws: Draws, targets: Targets | None = None) -> Any:
        if not isinstance(batch, torch.Tensor):
            return [self.on_batch(image, draws) for image in batch]
        if not self.scale or batch.is_floating_point() or batch.dtype == torch.bool:
            return batch.to(self.dtype)
        if batch.itemsize > 2:
            raise UsageError(
                f"ToFloat cannot tell what white is in {batch.dtype}. Store pictures as uint8, or"
                " pass scale=False."
            )
        if batch.is_cuda and self.dtype == torch.get_default_dtype():
            return batch / torch.iinfo(batch.dtype).max  # one kernel
        wide = batch.to(torch.promote_types(self.dtype, torch.float32))
        return wide.div_(torch.iinfo(batch.dtype).max).to(self.dtype)


class Normalize(ImageTransform):
    """`(x - mean) / std` for each channel. uint8 is scaled to [0, 1] first."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        super().__init__()
        self.mean, self.std = (
            torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
            for values in (mean, std)
        )
        lengths = {len(self.mean), len(self.std)}
        if len(lengths - {1}) > 1 or not np.isfinite(self.mean + self.std).all() or 0 in self.std:
            raise UsageError(f"{self} needs a finite mean and a non-zero std for each channel.")

    def on_batch(self, batch: Any, draws: Draws, targets: Targets | None = None) -> Any:
        if not len(sizes_of(batch, self)):
            return batch
        first, channels = batch[0], max(len(self.mean), len(self.std))
        if channels not in (1, len(first)):
            raise UsageError(f"{self} is for {channels} channels, and a picture has {len(first)}.")
        if first.dtype == torch.uint8 and max(self.mean) > 1:
            raise UsageError(BYTE_UNITS.format(self))
        mean, std = np.broadcast_arrays(self.mean, self.std)
        unit = 255 if first.dtype == torch.uint8 else 1
        dtype = first.dtype if first.is_floating_point() else torch.float32
        terms = np.array([1 / (unit * std), -mean / std])[..., None, None]
        scale, shift = beside(first, terms, torch.promote_types(dtype, torch.float32))
        if isinstance(batch, torch.Tensor):
            return _affine(batch, scale, shift).to(dtype)
        return [_affine(image[None], scale, shift)[0].to(dtype) for image in batch]


def _affine(batch: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    if not batch.is_cpu or batch.requires_grad:
        return torch.addcmul(shift, batch, scale)  # one kernel, the conversion included
    floats = np.dtype(np.float64 if scale.dtype == torch.float64 else np.float32)
    result = torch.from_numpy(fresh(batch.shape, floats))
    for source, tile in zip(tiles(batch), tiles(result), strict=True):
        tile.copy_(source).mul_(scale).add_(shift)
    return result
