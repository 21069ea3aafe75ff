"""Boxes, masks and keypoints follow their picture."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from shardload._errors import UsageError, warn
from shardload.transforms import _pixels
from shardload.transforms._images import Target, Targets, beside

#: For objects and for crowds: the prefix of their keys, and the keys that have an entry for each.
PER_OBJECT = {
    "": ("boxes", "labels", "masks", "keypoints", "area", "iscrowd"),
    "crowd_": ("crowd_boxes", "crowd_labels", "crowd_masks", "crowd_area"),
}
_COCO_MIRROR = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]
_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def reframe(target: Target, size: list[int], window: list[int], output: list[int]) -> None:
    """Objects whose boxes leave the window are dropped, since the models refuse empty boxes."""
    top, left, height, width = window
    scale = [output[1] / width, output[0] / height]
    cuts = top > 0 or left > 0 or top + height < size[0] or left + width < size[1]
    if (points := target.get("keypoints")) is not None:
        corner, limit, factor = beside(points, [[left, top], [width, height], scale], points.dtype)
        places = points[..., :2] - corner
        seen = (points[..., 2] > 0) & ((places >= 0) & (places <= limit)).all(dim=-1)
        target["keypoints"] = torch.cat([places * factor, points[..., 2:]], -1) * seen[..., None]
    for prefix, keys in PER_OBJECT.items():
        share: torch.Tensor | float = scale[0] * scale[1]
        if (boxes := target.get(f"{prefix}boxes")) is not None:
            terms = [[left, top] * 2, [width, height] * 2, scale * 2]
            corner, limit, factor = beside(boxes, terms, boxes.dtype)
            target[f"{prefix}boxes"] = (boxes - corner).clamp_(min=0).minimum(limit) * factor
            share = _areas(target[f"{prefix}boxes"]) / _areas(boxes) if cuts else share
        if f"{prefix}area" in target:
            target[f"{prefix}area"] = target[f"{prefix}area"] * share
        if boxes is not None and cuts:
            kept = (_areas(target[f"{prefix}boxes"]) > 0).nonzero()[:, 0]
            target.update({key: target[key][kept] for key in keys if key in target})
        if (masks := target.get(f"{prefix}masks")) is not None:
            target[f"{prefix}masks"] = _reframed_masks(masks, window, output)


def mirror(targets: Targets, chosen: list[int], widths: list[int]) -> None:
    for number in chosen:
        target, width = targets.each[number], widths[number]
        for prefix in PER_OBJECT:
            if (boxes := target.get(f"{prefix}boxes")) is not None:
                target[f"{prefix}boxes"] = boxes.clone()
                target[f"{prefix}boxes"][:, ::2] = width - boxes[:, ::2].flip(1)
            if f"{prefix}masks" in target:
                target[f"{prefix}masks"] = target[f"{prefix}masks"].flip(-1)
        if (points := target.get("keypoints")) is not None:
            points = points[:, beside(points, _partners(targets.keypoint_names, points.shape[1]))]
            points[..., 0] = width - points[..., 0]
            target["keypoints"] = points * (points[..., 2:] > 0)


def _areas(boxes: torch.Tensor) -> torch.Tensor:
    sides = boxes[:, 2:] - boxes[:, :2]
    return sides[:, 0] * sides[:, 1]


def _reframed_masks(masks: torch.Tensor, window: list[int], output: list[int]) -> torch.Tensor:
    if not len(masks):
        return masks.new_empty((0, *output))
    cut = _pixels.reframed(masks[:, None], np.array([window]), window[2:], _pixels.Style())
    if window[2:] != output:
        cut = functional.interpolate(cut.byte(), output, mode="nearest").to(masks.dtype)
    return cut[:, 0]


def _partners(names: Sequence[Sequence[str]], count: int) -> list[int]:
    """For each keypoint, the one whose place it takes in a mirror."""
    if not names and count == len(_COCO_MIRROR):
        return _COCO_MIRROR
    found = set()
    for own in names:
        plain = [re.sub(r"(?<=[a-zLR])(?=[A-Z])(?![A-Z]{2})", "_", name).lower() for name in own]
        others = [_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name) for name in plain]
        partners = [
            plain.index(other) if other != plain[i] and other in plain else i
            for i, other in enumerate(others)
        ]
        found.add((*partners, *range(len(own), count)))
    if len(found) > 1:
        raise UsageError(
            "RandomHorizontalFlip cannot swap left and right keypoints, as the classes pair them"
            " differently. Leave it out, or flip in a transform of your own."
        )
    partners = list(found.pop()) if found else list(range(count))
    if count > 1 and partners == sorted(partners):
        warn("No keypoints are named left and right, so RandomHorizontalFlip swaps none of them.")
    return partners
