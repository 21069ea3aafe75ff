"""What the transforms of pictures share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from shardload._codecs.stored import Jpeg
from shardload._data.detection import target_part
from shardload._data.parts import PLACES, Part, channels_last
from shardload._data.values import delivered, first_sample
from shardload._errors import UsageError, warn
from shardload._text import listing
from shardload.transforms._base import Columns, Draws, Transform
from shardload.transforms._own.forms import as_form, is_pil

#: One tensor of shape (N, C, H, W), or a list of pictures whose sizes may differ.
Images: TypeAlias = torch.Tensor | list[torch.Tensor]
Target: TypeAlias = dict[str, Any]
_OF_OBJECTS = tuple(entry.name for entry in target_part().entries if entry.objects)
_OF_PICTURES = ("image_id", "size", "orig_size", "cost")


class ImageTransform(Transform):
    def forward(self, image: Any, target: Target | None = None) -> Any:
        """Outside the loader: for a picture, a batch or a list, drawing from torch's generator."""
        batch: Images
        if isinstance(image, list | tuple) and all(
            isinstance(x, torch.Tensor) or is_pil(x) for x in image
        ):
            batch, single = [_as_tensor(each).clone() for each in image], False
        else:
            single = (image := _as_tensor(image)).ndim != 4
            batch = (image[None] if single else image).clone()
        draws = Draws.from_torch(len(batch))
        columns = Columns([Part("image")], [batch])
        if target is not None:
            self._check_target(target, len(batch))
            masks = _own_masks(target) if self._moves_pixels() else {}
            part = target_part(own=[Part(key, role="mask") for key in masks])
            columns = Columns([Part("image"), part], [batch, [{**target, **masks}]])
        self.on_columns(columns, draws)
        if target is not None and self._moves_pixels():
            self._warn_of_unknown_keys(target, first_sample(delivered(columns.values[1])))
        result = delivered(columns.values[0])
        result = first_sample(result) if single else result
        return result if target is None else (result, first_sample(delivered(columns.values[1])))

    def _check_target(self, target: Target, pictures: int) -> None:
        if not isinstance(target, Mapping):
            raise UsageError(
                f"{self} takes one picture's target as a dict, and got a {type(target).__name__}."
                ' Pass masks of objects as {"masks": masks}.'
            )
        if pictures > 1 and self._moves_pixels():
            raise UsageError(f"{self} got {pictures} pictures with one target. Call it on each.")
        form = getattr(target.get("boxes"), "format", "XYXY")
        if (form := getattr(form, "value", form)) != "XYXY" and self._moves_pixels():
            raise UsageError(f"{self} moves boxes in the format XYXY. Convert these from {form}.")

    def _warn_of_unknown_keys(self, before: Target, after: Target | list[Target]) -> None:
        """One target cannot show whether a key of the user's belongs to its objects."""
        unknown = {key: x for key, x in before.items() if key not in _OF_OBJECTS + _OF_PICTURES}
        name, count = type(self).__name__, _rows(before.get("boxes"))
        if boxes := [k for k, x in unknown.items() if k in PLACES or _is_a(x, "BoundingBoxes")]:
            warn(f'{name} moves "boxes", but not {listing(boxes)}. Pass boxes under that key.')
        views = [after] if isinstance(after, Mapping) else after
        dropped = any(_rows(view.get("boxes")) != count for view in views)
        if dropped and (stale := [key for key, x in unknown.items() if _rows(x) == count]):
            warn(
                f"{name} dropped objects, but not their rows in {listing(stale)}. If those belong"
                f' to the objects, pass torch.arange({count}) as "labels", and index them with what'
                " comes back."
            )

    def _moves_pixels(self) -> bool:
        return False

    def extra_repr(self) -> str:
        shown = {k: v for k, v in vars(self).items() if k[0] != "_" and k != "training"}
        return ", ".join(f"{name}={value}" for name, value in shown.items())


def _own_masks(target: Target) -> Target:
    """The whole picture's, as tensors. They move if they have its size."""
    return {
        key: value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
        for key, value in target.items()
        if key not in _OF_OBJECTS and (key == "mask" or _is_a(value, "Mask"))
        if isinstance(value, torch.Tensor | np.ndarray) or is_pil(value)
    }


def _is_a(value: Any, name: str) -> bool:
    """By name, so that torchvision need not be imported."""
    return type(value).__name__ == name


def _rows(value: Any) -> int | None:
    listed = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if listed else None


def _as_tensor(image: Any) -> torch.Tensor:
    return torch.as_tensor(as_form(image, "tensor") if is_pil(image) else image)


def sizes_of(images: Images, user: object) -> np.ndarray:
    """Each picture's height and width."""
    dense = isinstance(images, torch.Tensor)
    for image in images[:1] if dense else images:
        shape = tuple(image.shape) if isinstance(image, torch.Tensor | Jpeg) else ()
        if len(shape) != 3 or channels_last(shape):
            raise UsageError(
                f"{user} takes pictures of shape (channels, height, width), and a sample is"
                f" {shape or type(image).__name__}. Store them with the channels first."
            )
    if isinstance(images, torch.Tensor):
        return np.broadcast_to(images.shape[2:], (len(images), 2))
    return np.array([image.shape[1:] for image in images], np.int64).reshape(-1, 2)


def kinds_of(images: Images, user: object) -> list[torch.Tensor]:
    """A picture of each type and number of channels, for checks that must not wait for a draw."""
    sizes_of(images, user)
    some = images[:1] if isinstance(images, torch.Tensor) else images
    return list({(len(image), image.dtype): image for image in some}.values())
