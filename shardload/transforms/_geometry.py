"""Crops, resizes and padding. Arguments and results are those of torchvision's namesakes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from shardload._base.errors import UsageError, choice
from shardload._codecs.stored import PhotoBatch
from shardload._device.kernels.reframe import reframe, takes
from shardload._device.transfer import on_device_of, unpacked
from shardload._views.parts import Part
from shardload.transforms._arguments import Fill, Size, fill_of, positive_span, repeated
from shardload.transforms._base import Draws, first_that_fits
from shardload.transforms._images import Images
from shardload.transforms._moves import Geometric, Move
from shardload.transforms._resampling import (
    INTERPOLATIONS,
    PADDING_MODES,
    Resampling,
    crop_and_resize,
    crop_and_resize_masks,
    pad_constant,
    pad_with_own,
)

_MODES = ("constant", "edge", "reflect", "symmetric")


class _Windowed(Geometric):
    """Cuts a window out of each picture, and scales it to the size of the output."""

    size: tuple[int, ...]
    fill = Fill(None)
    padding_mode = "constant"
    interpolation = "bilinear"

    def windows(self, sizes: np.ndarray, draws: Draws) -> np.ndarray:
        """Top, left, height and width for each picture. A window may reach outside it."""
        raise NotImplementedError

    def outputs(self, sizes: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.size, sizes.shape)

    def draw(self, sizes: np.ndarray, draws: Draws) -> Move:
        windows, outputs = self.windows(sizes, draws), self.outputs(sizes)
        style = self.fill, self.padding_mode, self.interpolation
        return CropAndResize(sizes, windows, outputs, *style, one_size=len(self.size) == 2)


class RandomCrop(_Windowed):
    """Cuts a window of `size` out of each picture at a random place, after any padding.

    `padding` is one number, (left and right, top and bottom), or (left, top, right, bottom).

    `padding_mode` is "constant", "reflect" or "edge".

    >>> T.RandomCrop(32, padding=4)(image).shape
    torch.Size([3, 32, 32])
    """

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill: Any = 0,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__()
        self.size = repeated("size", size, 2, least=1)
        self.padding = repeated("padding", padding or 0, 4, least=0)
        self.pad_if_needed, self.fill = pad_if_needed, fill_of(fill)
        self.padding_mode = choice(padding_mode, "padding_mode", PADDING_MODES)

    def windows(self, sizes: np.ndarray, draws: Draws) -> np.ndarray:
        windows = np.empty((4, len(sizes)), np.int64)
        for axis, (before, after) in enumerate((self.padding[1::2], self.padding[0::2])):
            room = sizes[:, axis] + (before + after - self.size[axis])
            if room.min() < 0 and not self.pad_if_needed:
                raise UsageError(
                    f"{self} is larger than a picture of size {sizes[room.argmin()].tolist()}."
                    " Resize first, or pass pad_if_needed=True."
                )
            corners = draws.below(np.abs(room) + 1, "corner", axis)
            windows[axis] = corners + np.minimum(room, 0) - before
            windows[axis + 2] = self.size[axis]
        return windows.T


class CenterCrop(_Windowed):
    """Cuts `size` out of each picture's middle. One that is too small is padded with zeros.

    >>> T.CenterCrop(24)(image).shape
    torch.Size([3, 24, 24])
    """

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = repeated("size", size, 2, least=1)

    def windows(self, sizes: np.ndarray, draws: Draws) -> np.ndarray:
        room = sizes - self.size
        corners = np.where(room < 0, -(-room // 2), np.rint(room / 2).astype(np.int64))
        return np.hstack([corners, self.outputs(sizes)])


class Resize(_Windowed, takes_files=True):
    """Scales each picture to (height, width), or its shorter side to one number.

    With one number, `max_size` bounds the longer side. `interpolation` is "bilinear" or "bicubic",
    and always antialiased.

    >>> T.Resize(16)(image).shape
    torch.Size([3, 16, 24])
    """

    def __init__(
        self, size: Size, interpolation: Any = "bilinear", max_size: int | None = None
    ) -> None:
        super().__init__()
        self.size = repeated("size", size, 2, least=1)[: np.size(size)]
        self.interpolation = choice(interpolation, "interpolation", INTERPOLATIONS)
        self.max_size = max_size
        if max_size is not None and (len(self.size) == 2 or max_size <= self.size[0]):
            raise UsageError(f"{self}: max_size needs a size of one number, which it exceeds.")

    def windows(self, sizes: np.ndarray, draws: Draws) -> np.ndarray:
        return np.hstack([np.zeros_like(sizes), sizes])

    def outputs(self, sizes: np.ndarray) -> np.ndarray:
        if len(self.size) == 2:
            return super().outputs(sizes)
        outputs = self.size[0] * sizes // sizes.min(axis=1, keepdims=True)
        longer = outputs.max(axis=1, keepdims=True)
        return np.maximum(1, outputs * np.minimum(longer, self.max_size or longer) // longer)


class RandomResizedCrop(_Windowed, takes_files=True):
    """Cuts a random window out of each picture, and scales it to `size`.

    The window has a share of the area within `scale`, and width over height within `ratio`.

    >>> T.RandomResizedCrop(24)(image).shape
    torch.Size([3, 24, 24])
    """

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
    ) -> None:
        super().__init__()
        self.size = repeated("size", size, 2, least=1)
        self.scale, self.ratio = tuple(scale), tuple(ratio)
        self.interpolation = choice(interpolation, "interpolation", INTERPOLATIONS)
        if len(self.scale) != 2 or len(self.ratio) != 2 or min(scale) < 0 or min(ratio) <= 0:
            raise UsageError(f"{self}: scale and ratio are each a pair of positive bounds.")

    def windows(self, sizes: np.ndarray, draws: Draws) -> np.ndarray:
        height, width = sizes.T
        # After ten misses: the centre, at the nearest ratio that is allowed.
        shapes = np.minimum(sizes, np.rint([width / min(self.ratio), height * max(self.ratio)]).T)
        ratios = [*map(math.log, self.ratio)]

        def tried(some: np.ndarray, attempts: range) -> tuple[np.ndarray, np.ndarray]:
            own = draws.of(some)
            share = own.attempts("area", attempts, self.scale)
            ratio = own.attempts("ratio", attempts, ratios)
            found = np.rint(np.sqrt(height[some] * width[some] * share * np.exp([-ratio, ratio])))
            return found, ((found > 0) & (found <= sizes[some].T[:, None])).all(axis=0)

        missed = first_that_fits(shapes, np.arange(len(sizes)), tried)
        shapes = np.maximum(shapes, 1).astype(np.int64)
        corners = draws.corners(room := sizes - shapes)
        corners[missed] = room[missed] // 2
        return np.hstack([corners, shapes])


class ScaleJitter(Geometric):
    """Scales a picture to fit `target_size`, and then by a factor within `scale_range`.

    As in torchvision, the first number of `target_size` bounds the width.

    >>> scaled = T.ScaleJitter((64, 64), scale_range=(0.5, 2))(image)
    """

    def __init__(
        self,
        target_size: Size,
        scale_range: Sequence[float] = (0.1, 2.0),
        interpolation: Any = "bilinear",
        antialias: bool = True,
    ) -> None:
        super().__init__()
        self.target_size = repeated("target_size", target_size, 2, least=1)
        self.scale_range = positive_span("scale_range", scale_range)
        self.interpolation = choice(interpolation, "interpolation", INTERPOLATIONS)
        if not antialias:
            raise UsageError("ScaleJitter is always antialiased. Leave out antialias.")

    @property
    def draws_sizes(self) -> bool:
        return self.scale_range[0] != self.scale_range[1]

    def draw(self, sizes: np.ndarray, draws: Draws) -> Move:
        factors = (self.target_size[::-1] / sizes).min(axis=1) * draws.between(self.scale_range)
        outputs = np.maximum(1, (sizes * factors[:, None]).round(6).astype(np.int64))
        windows = np.hstack([np.zeros_like(sizes), sizes])
        style = Fill(None), "constant", self.interpolation
        return CropAndResize(sizes, windows, outputs, *style, one_size=False)


@dataclass
class CropAndResize(Move):
    """A window is cut out of each picture, and scaled to the size of the output."""

    sizes: np.ndarray
    windows: np.ndarray  # top, left, height and width
    outputs: np.ndarray
    fill: Fill
    padding_mode: str
    interpolation: str
    one_size: bool

    @property
    def resampling(self) -> Resampling:
        return Resampling(self.fill.picture or (0,), self.padding_mode, self.interpolation)

    def pictures(self, images: Images) -> Images:
        if isinstance(images, PhotoBatch):
            stacked = images.stacked or self.one_size
            return images.scaled(self.windows, self.outputs, self.interpolation, stacked)
        if self._suits_kernel(images):
            cubic, fill = self.interpolation == "bicubic", int(self.resampling.fill[0])
            flat, shapes = reframe(images, self.windows, self.outputs, cubic=cubic, fill=fill)
            dense = isinstance(images, torch.Tensor) or (self.one_size and not np.ptp(shapes[:, 0]))
            return flat.view(len(shapes), *shapes[0].tolist()) if dense else unpacked(flat, shapes)
        if isinstance(images, torch.Tensor):
            return crop_and_resize(images, self.windows, self.outputs[0].tolist(), self.resampling)
        return [
            crop_and_resize(image[None], window[None], output.tolist(), self.resampling)[0]
            for image, window, output in zip(images, self.windows, self.outputs, strict=True)
        ]

    def masks(self, masks: torch.Tensor) -> torch.Tensor:
        output = self.outputs[0].tolist()
        return crop_and_resize_masks(masks, self.windows, output, self.padding_mode, self.fill.mask)

    def object_masks(self, masks: torch.Tensor, number: int) -> torch.Tensor:
        window, output = self.windows[number].tolist(), self.outputs[number].tolist()
        if not len(masks):
            return masks.new_empty((0, *output))
        if masks.dtype not in (torch.uint8, torch.bool):  # the quicker way below goes through bytes
            return crop_and_resize_masks(masks[None], np.array([window]), output, "constant")[0]
        inside = crop_and_resize(masks[:, None], np.array([window]), window[2:], Resampling())
        if window[2:] != output:
            inside = functional.interpolate(inside.byte(), output, mode="nearest").to(masks.dtype)
        return inside[:, 0]

    def boxes(self, boxes: torch.Tensor, number: int) -> torch.Tensor:
        terms = [term * 2 for term in self._terms(number)]
        corner, limit, factor = on_device_of(boxes, terms, self._type_for(boxes, number))
        return (boxes - corner).clamp_(min=0).minimum(limit) * factor

    def keypoints(self, points: torch.Tensor, number: int, part: Part) -> torch.Tensor:
        corner, limit, factor = on_device_of(
            points, self._terms(number), self._type_for(points, number)
        )
        places = points[..., :2] - corner
        seen = (points[..., 2] > 0) & ((places >= 0) & (places <= limit)).all(dim=-1)
        return torch.cat([places * factor, points[..., 2:]], -1) * seen[..., None]

    def cuts(self, number: int) -> bool:
        corner, extent = self.windows[number, :2], self.windows[number, 2:]
        return bool((corner > 0).any() or (corner + extent < self.sizes[number]).any())

    def area_factor(self, number: int) -> float:
        across, down = self._terms(number)[2]
        return across * down

    def _suits_kernel(self, images: Images) -> bool:
        fill, *others = self.resampling.fill
        if self.padding_mode != "constant" or others or fill not in range(256):
            return False
        # Cutting a tensor without scaling is a few calls anyway, and needs no table.
        scales = ((self.windows[:, 2 + axis] != self.outputs[:, axis]).any() for axis in (0, 1))
        return (isinstance(images, list) or any(scales)) and takes(images, self.outputs)

    def _type_for(self, places: torch.Tensor, number: int) -> torch.dtype:
        """Whole numbers stay so only if they are not scaled."""
        fits = places.is_floating_point() or self._terms(number)[2] == [1, 1]
        return places.dtype if fits else torch.float32

    def _terms(self, number: int) -> list[list[float]]:
        """The window's corner, its extent and its scale, each as x and y."""
        top, left, height, width = self.windows[number].tolist()
        rows, columns = self.outputs[number].tolist()
        return [[left, top], [width, height], [columns / width, rows / height]]


class Pad(Geometric):
    """Adds a border around each picture.

    `padding` is one number, (left and right, top and bottom), or (left, top, right, bottom).

    `padding_mode` is "constant", "edge", "reflect" or "symmetric".

    >>> T.Pad(2)(image).shape
    torch.Size([3, 36, 52])
    """

    def __init__(self, padding: Size, fill: Any = 0, padding_mode: str = "constant") -> None:
        super().__init__()
        self.padding, self.fill = repeated("padding", padding, 4, least=0), fill_of(fill)
        self.padding_mode = choice(padding_mode, "padding_mode", _MODES)

    def draw(self, sizes: np.ndarray, draws: Draws) -> Move:
        return Border(self.padding, self.fill, self.padding_mode)


@dataclass
class Border(Move):
    sides: tuple[int, ...]  # left, top, right and bottom
    fill: Fill
    mode: str

    def pictures(self, images: Images) -> Images:
        fill = self.fill.picture or (0,)
        if isinstance(images, torch.Tensor):
            return self._padded(images, fill)
        return [self._padded(image[None], fill)[0] for image in images]

    def masks(self, masks: torch.Tensor) -> torch.Tensor:
        return self._padded(masks, (self.fill.mask,))

    def object_masks(self, masks: torch.Tensor, number: int) -> torch.Tensor:
        return pad_constant(masks, self.sides, (0,))  # a reflection has no box, so it has no mask

    def boxes(self, boxes: torch.Tensor, number: int) -> torch.Tensor:
        return boxes + on_device_of(boxes, self.sides[:2] * 2, boxes.dtype)

    def keypoints(self, points: torch.Tensor, number: int, part: Part) -> torch.Tensor:
        return (points + on_device_of(points, [*self.sides[:2], 0], points.dtype)) * (
            points[..., 2:] > 0
        )

    def _padded(self, values: torch.Tensor, fill: tuple[float, ...]) -> torch.Tensor:
        if self.mode == "constant":
            return pad_constant(values, self.sides, fill)
        return pad_with_own(values, self.sides, self.mode)
