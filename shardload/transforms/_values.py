"""Transforms that neither move pixels nor mix colours: scaling values, blurring and erasing."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from shardload._base.errors import UsageError, choice
from shardload._base.memory import for_batches
from shardload._device.kernels import blur
from shardload._device.transfer import Tilewise, on_device_of, tiles
from shardload._views.parts import Part, cut
from shardload.transforms._arguments import (
    Size,
    numbers,
    positive_span,
    probability,
    repeated,
    span,
)
from shardload.transforms._base import Draws, first_that_fits, one_sample
from shardload.transforms._images import (
    ImageTransform,
    apply_to_chosen,
    bits,
    floats,
    frame_by_frame,
    per_channel,
    sizes_of,
)

_SMALL_PICTURE = 64 * 64
BYTE_UNITS = (
    "{} has a mean above 1, but uint8 pictures are scaled to [0, 1] first. Divide the mean and"
    " std by 255; ds.stats() gives them in the stored units."
)


class ToFloat(ImageTransform):
    """Turns pictures into floats of `dtype`.

    With `scale`, integers of 8 or 16 bits are divided by their type's maximum: uint8 lands in
    [0, 1].

    >>> T.ToFloat()(image).max()
    tensor(1.)
    """

    def __init__(self, dtype: torch.dtype = torch.float32, scale: bool = True) -> None:
        super().__init__()
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise UsageError(f"ToFloat's dtype is {dtype!r}; expected one such as torch.float32.")
        self.dtype, self.scale = dtype, scale

    def on_batch(self, batch: Any, draws: Draws) -> Any:
        if not isinstance(batch, torch.Tensor):
            if len(batch) < 2 or not all(map(_is_bytes_on_gpu, batch)):
                return [self.on_batch(image, draws) for image in batch]
            flat = self.on_batch(torch.cat([x.reshape(-1) for x in batch]), draws)  # in one launch
            shapes = [image.shape for image in batch]
            return [*map(torch.Tensor.view, cut(flat, [s.numel() for s in shapes]), shapes)]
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
    """`(x - mean) / std` for each channel. uint8 is scaled to [0, 1] first.

    >>> normalized = T.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])(image)
    """

    #: torchvision's refuses integers, which its `ToTensor` leaves unscaled unless they are bytes.
    takes_wide_integers = True

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        super().__init__()
        self.mean, self.std = (
            torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
            for values in (mean, std)
        )
        lengths = {len(self.mean), len(self.std)}
        if len(lengths - {1}) > 1 or not np.isfinite(self.mean + self.std).all() or 0 in self.std:
            raise UsageError(f"{self} needs a finite mean and a non-zero std for each channel.")

    @frame_by_frame
    def on_batch(self, batch: Any, draws: Draws) -> Any:
        if not len(batch):
            return batch
        terms = self._terms(first := batch[0])
        dtype = first.dtype if first.is_floating_point() else torch.float32
        if isinstance(batch, torch.Tensor):
            return _affine(batch, *terms).to(dtype)
        return [_affine(image[None], *terms)[0].to(dtype) for image in batch]

    def while_reading(self, parts: Sequence[Part]) -> Tilewise | None:
        sizes_of(like := one_sample(parts[0]), self)  # raises for what is no picture
        suits = like.dtype == torch.uint8 and like.ndim == 4
        return _affine_on_cpu(like, *self._terms(like[0])) if suits else None

    def _terms(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Each channel's factor, and what is then added."""
        channels = max(len(self.mean), len(self.std))
        if channels not in (1, len(image)):
            raise UsageError(f"{self} is for {channels} channels, and a picture has {len(image)}.")
        if image.dtype == torch.uint8 and max(self.mean) > 1:
            raise UsageError(BYTE_UNITS.format(self))
        if not (
            image.is_floating_point() or image.dtype == torch.uint8 or self.takes_wide_integers
        ):
            raise UsageError(
                f"torchvision's Normalize takes floats, and these pictures are {image.dtype}. Put"
                " ToFloat() before it."
            )
        return _terms((*self.mean,), (*self.std,), image.dtype, image.device)


@lru_cache(256)
def _terms(
    means: tuple[float, ...], stds: tuple[float, ...], dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, ...]:
    """The host waits for this copy, so any stream may read it."""
    (mean, std), unit = np.broadcast_arrays(means, stds), 255 if dtype == torch.uint8 else 1
    terms = np.array([1 / (unit * std), -mean / std])[..., None, None]
    with torch.inference_mode(False):
        wide = torch.promote_types(dtype, torch.float32)
        return torch.tensor(terms, dtype=wide, device="cpu").to(device).unbind()


def _is_bytes_on_gpu(image: Any) -> bool:
    return isinstance(image, torch.Tensor) and image.is_cuda and image.dtype is torch.uint8


def _affine(batch: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    if not batch.is_cpu or batch.requires_grad:
        return torch.addcmul(shift, batch, scale)  # one kernel, the conversion included
    floats = np.dtype(np.float64 if scale.dtype == torch.float64 else np.float32)
    result = torch.from_numpy(for_batches(batch.shape, floats))
    apply = _affine_on_cpu(batch, scale, shift).apply
    for source, out in zip(tiles(batch), tiles(result), strict=True):
        apply(source, out)
    return result


def _affine_on_cpu(like: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> Tilewise:
    # addcmul is vectorised only for one type, and along dimensions in which nothing is broadcast.
    channels, height, width = like.shape[1:]
    shape = channels, height if height * width <= _SMALL_PICTURE else 1, width
    scale, shift = (term.expand(shape).contiguous() for term in (scale, shift))

    def apply(source: torch.Tensor, out: torch.Tensor) -> None:
        torch.addcmul(shift, out.copy_(source), scale, out=out)

    return Tilewise(scale.dtype, apply)


class GaussianBlur(ImageTransform):
    """Blurs each picture, with a strength `sigma` that is drawn for it.

    `kernel_size` is one odd number, or (width, height). `sigma` is a number or a range.

    >>> blurred = T.GaussianBlur(5, sigma=(0.1, 2.0))(image)
    """

    def __init__(self, kernel_size: Size, sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        super().__init__()
        self.kernel_size = repeated("kernel_size", kernel_size, 2, least=1)
        if not all(side % 2 for side in self.kernel_size):
            raise UsageError(f"kernel_size is {kernel_size!r}; expected odd numbers.")
        given = numbers("sigma", sigma, [1, 2])
        self.sigma = positive_span("sigma", (given[0], given[-1]))

    def draw(self, draws: Draws) -> np.ndarray:
        """Each picture's sigma."""
        return draws.between(self.sigma)

    @frame_by_frame
    def on_batch(self, batch: Any, draws: Draws) -> Any:
        sizes, sigmas = sizes_of(batch, self), self.draw(draws)
        if (small := (sizes <= np.array(self.kernel_size[::-1]) // 2).any(axis=1)).any():
            raise UsageError(
                f"{self} reaches across a whole picture of size {sizes[small][0].tolist()}. Use a"
                " smaller kernel_size, or resize first."
            )
        every = np.ones(len(sizes), bool)
        return apply_to_chosen(
            batch, every, lambda some, numbers: self._blurred(some, sigmas[numbers])
        )

    def _blurred(self, images: torch.Tensor, sigmas: np.ndarray) -> torch.Tensor:
        across, down = (side // 2 for side in self.kernel_size)
        if blur.takes(images):
            blur.blur(images, _gaussians(down, sigmas), _gaussians(across, sigmas))
            return images
        values = functional.pad(floats(images), (across, across, down, down), "reflect")
        values = _along(_along(values, 2, _gaussians(down, sigmas)), 3, _gaussians(across, sigmas))
        return (values if images.is_floating_point() else values.round_()).to(images.dtype)


def _gaussians(reach: int, sigmas: np.ndarray) -> np.ndarray:
    curves = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigmas[:, None]) ** 2)
    return curves / curves.sum(axis=1, keepdims=True)


def _along(values: torch.Tensor, axis: int, curves: np.ndarray) -> torch.Tensor:
    """A sum of shifted copies. A convolution's rounding would depend on the batch and on TF32."""
    weights = on_device_of(values, curves.T, values.dtype)[..., None, None, None].unbind()
    copies = values.unfold(axis, len(weights), 1).unbind(-1)
    total = copies[0] * weights[0]
    for copy, weight in zip(copies[1:], weights[1:], strict=True):
        total.addcmul_(copy, weight)
    return total


class RandomErasing(ImageTransform):
    """Overwrites a random rectangle of each picture, with the chance `p`.

    It has a share of the area within `scale`, and height over width within `ratio`. `value` is a
    number, one for each channel, or "random" for standard normal noise. `inplace` has no effect.
    Masks, boxes and keypoints stay as they are.

    >>> erased = T.RandomErasing(p=0.25)(image)
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0.0,
        inplace: bool = False,
    ) -> None:
        super().__init__()
        self.p = probability(p, self)
        self.scale, self.ratio = span("scale", scale, 0, 1), positive_span("ratio", ratio)
        noisy = isinstance(value, str)
        self.value = choice(value, "value", ["random"]) if noisy else numbers("value", value)

    def draw(self, sizes: np.ndarray, draws: Draws) -> np.ndarray:
        """Top, left, height and width for each picture. One that is spared has no height."""
        shapes, waiting = np.zeros_like(sizes), np.flatnonzero(draws.uniform() < self.p)

        def tried(some: np.ndarray, attempts: range) -> tuple[np.ndarray, np.ndarray]:
            share = (own := draws.of(some)).attempts("area", attempts, self.scale)
            ratio = own.attempts("ratio", attempts, [*map(math.log, self.ratio)])
            found = np.rint(np.sqrt(sizes[some].prod(axis=1) * share * np.exp([ratio, -ratio])))
            return found, (found < sizes[some].T[:, None]).all(axis=0)

        first_that_fits(shapes, waiting, tried)
        return np.hstack([draws.corners(sizes - shapes), shapes])

    @frame_by_frame
    def on_batch(self, batch: Any, draws: Draws) -> Any:
        windows = self.draw(sizes_of(batch, self), draws)

        def erased(images: torch.Tensor, numbers: np.ndarray) -> torch.Tensor:
            if isinstance(self.value, str):
                values = _noise(images, draws.of(numbers))
            else:
                values = per_channel(images, self.value)
            own, (height, width) = windows[numbers], images.shape[2:]
            lines = np.arange(max(height, width)) - own[:, :2, None]
            crossed = on_device_of(images, (lines >= 0) & (lines < own[:, 2:, None]))
            inside = crossed[:, :1, :height, None] & crossed[:, 1:, None, :width]
            return torch.where(inside, bits(values), bits(images)).view(images.dtype)

        return apply_to_chosen(batch, windows[:, 2] * windows[:, 3] > 0, erased)


def _noise(like: torch.Tensor, draws: Draws) -> torch.Tensor:
    """A hash of each sample's draw and each place. A generator's would depend on the batch."""
    seeds = on_device_of(like, (draws.uniform("noise") * 2**31).astype(np.int32))[:, None]
    places = torch.arange(like.shape[1:].numel(), dtype=torch.int32, device=like.device)
    centred = (_mixed(_mixed(places) ^ seeds) >> 8).float().add_(0.5).mul_(2**-23)  # in (-1, 1)
    normal = centred.erfinv_().mul_(math.sqrt(2)).view(like.shape)
    return (normal if like.is_floating_point() else normal.int()).to(like.dtype)


def _mixed(words: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finish, in place, but for its last shift, which changes only low bits."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words ^= (words >> shift).bitwise_and_((1 << 32 - shift) - 1)
        words *= factor - (1 << 32)
    return words
