"""The two ways in which pixels move, each for pictures, masks, boxes and keypoints."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from shardload._codecs.stored import Jpeg
from shardload._data.parts import Part
from shardload._data.values import cut
from shardload._device.kernels.reframe import reframe, takes
from shardload._device.transfer import beside, unpacked
from shardload.transforms import _jpegs, _pixels
from shardload.transforms._images import Images
from shardload.transforms._keypoints import mirror_partners
from shardload.transforms._roles import BySample, Move


@dataclass
class Reframe(Move):
    """A window is cut out of each picture, and scaled to the size of the output."""

    sizes: np.ndarray
    windows: np.ndarray  # top, left, height and width
    outputs: np.ndarray
    style: _pixels.Style
    one_size: bool

    def pictures(self, images: Images) -> Images:
        if isinstance(images, list) and any(isinstance(image, Jpeg) for image in images):
            return _jpegs.scaled(images, self.windows, self.outputs, self.style, self.one_size)
        if self._suits_kernel(images):
            cubic, fill = self.style.interpolation == "bicubic", int(self.style.fill)
            flat, shapes = reframe(images, self.windows, self.outputs, cubic=cubic, fill=fill)
            dense = isinstance(images, torch.Tensor) or (self.one_size and not np.ptp(shapes[:, 0]))
            return flat.view(len(shapes), *shapes[0].tolist()) if dense else unpacked(flat, shapes)
        if isinstance(images, torch.Tensor):
            return _pixels.reframed(images, self.windows, self.outputs[0].tolist(), self.style)
        return [
            _pixels.reframed(image[None], window[None], output.tolist(), self.style)[0]
            for image, window, output in zip(images, self.windows, self.outputs, strict=True)
        ]

    def masks(self, masks: torch.Tensor) -> torch.Tensor:
        output = self.outputs[0].tolist()
        return _pixels.nearest(masks, self.windows, output, self.style.padding_mode)

    def object_masks(self, masks: torch.Tensor, number: int) -> torch.Tensor:
        window, output = self.windows[number].tolist(), self.outputs[number].tolist()
        if not len(masks):
            return masks.new_empty((0, *output))
        if masks.dtype not in (torch.uint8, torch.bool):  # the quicker way below goes through bytes
            return _pixels.nearest(masks[None], np.array([window]), output, "constant")[0]
        inside = _pixels.reframed(masks[:, None], np.array([window]), window[2:], _pixels.Style())
        if window[2:] != output:
            inside = functional.interpolate(inside.byte(), output, mode="nearest").to(masks.dtype)
        return inside[:, 0]

    def boxes(self, boxes: torch.Tensor, number: int) -> torch.Tensor:
        terms = [term * 2 for term in self._terms(number)]
        corner, limit, factor = beside(boxes, terms, self._type_for(boxes, number))
        return (boxes - corner).clamp_(min=0).minimum(limit) * factor

    def keypoints(self, points: torch.Tensor, number: int, part: Part) -> torch.Tensor:
        corner, limit, factor = beside(points, self._terms(number), self._type_for(points, number))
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
        if self.style.padding_mode != "constant" or self.style.fill not in range(256):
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


@dataclass
class Mirror(Move):
    """Left and right change places in the chosen pictures."""

    widths: np.ndarray
    chosen: np.ndarray

    def pictures(self, images: Images) -> Images:
        if isinstance(images, torch.Tensor):
            return _pixels.mirrored(images, self.chosen)
        return [*self.all_object_masks(dict(enumerate(images))).values()]

    def masks(self, masks: torch.Tensor) -> torch.Tensor:
        return _pixels.mirrored(masks, self.chosen)

    def object_masks(self, masks: torch.Tensor, number: int) -> torch.Tensor:
        return _pixels.flipped(masks) if self.chosen[number] else masks

    def all_object_masks(self, masks: BySample) -> BySample:
        some = [each for number, each in masks.items() if self.chosen[number]]
        if not takes(some, sizes := np.array([each.shape[-2:] for each in some])):
            return super().all_object_masks(masks)
        whole = np.hstack([np.zeros_like(sizes), sizes])
        return self._with(masks, unpacked(*reframe(some, whole, sizes, mirrored=True)))

    def boxes(self, boxes: torch.Tensor, number: int) -> torch.Tensor:
        return self.all_boxes({number: boxes})[number]

    def all_boxes(self, boxes: BySample) -> BySample:
        if not (some := {n: each for n, each in boxes.items() if self.chosen[n]}):
            return boxes
        together, counts = torch.cat([*some.values()]), [each.shape[0] for each in some.values()]
        widths = beside(together, np.repeat(self.widths[[*some]], counts), together.dtype)
        left, top, right, bottom = together.unbind(1)
        mirrored = torch.stack([widths - right, top, widths - left, bottom], 1)
        return self._with(boxes, cut(mirrored, counts))

    def _with(self, values: BySample, mirrored: list[torch.Tensor]) -> BySample:
        return values | dict(zip((n for n in values if self.chosen[n]), mirrored, strict=True))

    def keypoints(self, points: torch.Tensor, number: int, part: Part) -> torch.Tensor:
        if not self.chosen[number]:
            return points
        points = points[:, beside(points, mirror_partners(part.point_names, points.shape[1]))]
        points[..., 0] = int(self.widths[number]) - points[..., 0]
        return points * (points[..., 2:] > 0)
