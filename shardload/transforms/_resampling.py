"""Cutting and scaling pictures, each by its own window, in a few calls."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from shardload._device.transfer import on_device_of
from shardload.transforms._images import bits, has_no_kernels, per_channel

PADDING_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate"}
INTERPOLATIONS = ("bilinear", "bicubic")
_CPU_MATRIX_SIDE = 64  # on the CPU, larger pictures are scaled faster one by one
_SCALED_VALUES = 1 << 24  # at a time, which bounds the float copies


class Resampling(NamedTuple):
    fill: tuple[float, ...] = (0,)
    padding_mode: str = "constant"
    interpolation: str = "bilinear"


def crop_and_resize(
    images: torch.Tensor, windows: np.ndarray, output: list[int], resampling: Resampling
) -> torch.Tensor:
    """Each picture's window, at the size `output`."""
    if len(windows) == 1 or not np.ptp(windows[:, 2:], axis=0).any():
        images = _cut(images, windows, resampling)
        if list(images.shape[2:]) != output:
            images = _scaled(images, output, resampling.interpolation)
        return images.contiguous()
    large = images.is_cpu and max(*images.shape[2:], *output) > _CPU_MATRIX_SIDE
    if large or resampling.interpolation != "bilinear":
        pairs = zip(images, windows, strict=True)
        return torch.cat(
            [crop_and_resize(x[None], window[None], output, resampling) for x, window in pairs]
        )
    rows = max(1, _SCALED_VALUES // (images.shape[1] * max(*images.shape[2:], *output) ** 2))
    parts = zip(images.split(rows), on_device_of(images, windows).split(rows), strict=True)
    return torch.cat([_scaled_windows(part, some, output) for part, some in parts])


def crop_and_resize_masks(
    masks: torch.Tensor, windows: np.ndarray, output: list[int], padding_mode: str, fill: float = 0
) -> torch.Tensor:
    """Like `crop_and_resize`, with no value but the masks' own and `fill`."""
    count, *inner, height, width = masks.shape
    rows, columns = (
        on_device_of(masks, _nearest_places(windows[:, axis::2], side, output[axis], padding_mode))
        for axis, side in enumerate((height, width))
    )
    padded = bits(_padded(masks.reshape(count, -1, height, width), (0, 0, 1, 1), (fill,)))
    picked = padded.take_along_dim(rows[:, None, :, None], 2)
    picked = picked.take_along_dim(columns[:, None, None, :], 3)
    return picked.view(count, *inner, *output).view(masks.dtype)


def _nearest_places(spans: np.ndarray, side: int, output: int, padding_mode: str) -> np.ndarray:
    """For each start and length, the place of each output pixel. `side` stands for the padding."""
    starts, lengths = spans[:, :1], spans[:, 1:]
    step = lengths.astype(np.float32) / np.float32(output)  # rounded as torch's "nearest" does
    within = (np.arange(output, dtype=np.float32) * step).astype(np.int64)
    places = starts + np.minimum(within, lengths - 1)
    if padding_mode == "constant":
        return np.where((places < 0) | (places >= side), side, places)
    if padding_mode == "reflect":
        places = side - 1 - np.abs(side - 1 - places % max(1, 2 * side - 2))
    return places.clip(0, side - 1)


def _cut(images: torch.Tensor, windows: np.ndarray, resampling: Resampling) -> torch.Tensor:
    """Windows of one size."""
    tops, lefts, (height, width) = windows[:, 0], windows[:, 1], windows[0, 2:].tolist()
    left, right, top, bottom = (
        int(max(0, overhang))
        for corners, room in ((lefts, images.shape[3] - width), (tops, images.shape[2] - height))
        for overhang in (-corners.min(), corners.max() - room)
    )
    if any(sides := (left, top, right, bottom)):
        images = _padded(images, sides, resampling.fill, resampling.padding_mode)
        tops, lefts = tops + top, lefts + left
    if len(tops) == 1 or not (np.ptp(tops) or np.ptp(lefts)):
        return images[:, :, tops[0] : tops[0] + height, lefts[0] : lefts[0] + width]
    every = bits(images).unfold(2, height, 1).unfold(3, width, 1)  # a view of all possible windows
    index = np.stack([np.arange(len(images)), tops, lefts])
    if images.is_cpu and images.dtype == torch.uint8:  # NumPy copies by rows, torch by bytes
        return torch.from_numpy(every.numpy()[index[0], :, index[1], index[2]])
    numbers, rows, columns = on_device_of(images, index)
    return every[numbers, :, rows, columns].view(images.dtype)


def _padded(
    images: torch.Tensor, sides: tuple[int, ...], fill: tuple[float, ...], mode: str = "constant"
) -> torch.Tensor:
    """In one call where torch has one."""
    margins = [sides[side] for side in (0, 2, 1, 3)]
    if mode == "constant" and any(fill):
        return pad_constant(images, sides, fill)
    if mode == "constant":
        return functional.pad(bits(images), margins).view(images.dtype)
    plain = images.dtype != torch.bool and not has_no_kernels(images)
    if plain and max(sides) < min(images.shape[2:]):
        return functional.pad(images, margins, PADDING_MODES[mode])
    return pad_with_own(images, sides, mode)


def pad_constant(
    values: torch.Tensor, sides: tuple[int, ...], fill: tuple[float, ...]
) -> torch.Tensor:
    """The border may differ by channel. `sides` are left, top, right and bottom."""
    (left, top, right, bottom), (height, width) = sides, values.shape[-2:]
    result = values.new_empty((*values.shape[:-2], top + height + bottom, left + width + right))
    result[...] = per_channel(values, fill)
    result[..., top : top + height, left : left + width] = values
    return result


def pad_with_own(values: torch.Tensor, sides: tuple[int, ...], mode: str) -> torch.Tensor:
    """With the picture's own pixels, as NumPy's `mode` takes them."""
    padded = bits(values)
    for axis, margins in ((-2, sides[1::2]), (-1, sides[0::2])):
        places = np.pad(np.arange(values.shape[axis]), margins, mode)  # type: ignore[call-overload]
        padded = padded.index_select(axis, on_device_of(values, places))
    return padded.view(values.dtype)


def _scaled(images: torch.Tensor, size: Sequence[int], mode: str) -> torch.Tensor:
    if images.dtype in (torch.float32, torch.float64) or (
        images.is_cpu and images.dtype == torch.uint8 and max(size) > 1  # torch fails on one pixel
    ):
        return functional.interpolate(images, size, mode=mode, antialias=True)
    return _as_type(_scaled(images.float(), size, mode), images.dtype)


def _scaled_windows(images: torch.Tensor, windows: torch.Tensor, size: list[int]) -> torch.Tensor:
    """Scaling is linear, so a matrix on each side of a picture both cuts and scales it."""
    rows, columns = (
        _weights(windows[:, axis], windows[:, axis + 2], images.shape[axis + 2], size[axis])
        for axis in (0, 1)
    )
    count, channels, height, width = images.shape
    with torch.autocast(images.device.type, enabled=False):
        narrow = images.float().reshape(count, -1, width) @ columns.mT
        return _as_type(rows[:, None] @ narrow.view(count, channels, height, -1), images.dtype)


def _weights(starts: torch.Tensor, lengths: torch.Tensor, side: int, output: int) -> torch.Tensor:
    """Of shape (pictures, output, side): the triangle filter of antialiased bilinear scaling."""
    lengths = lengths.view(-1, 1, 1).float()
    step = lengths / output
    centres = (torch.arange(output, device=starts.device)[:, None] + 0.5).float() * step
    pixels = (torch.arange(side, device=starts.device) + 0.5).float() - starts.view(-1, 1, 1)
    weights = (pixels - centres).abs_().div_(-step.clamp(min=1)).add_(1).clamp_(min=0)
    weights *= (pixels > 0) & (pixels < lengths)
    return weights.div_(weights.sum(dim=2, keepdim=True))


def _as_type(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not (dtype.is_floating_point or dtype == torch.bool):
        values = values.round_().clamp_(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return values.to(dtype)
