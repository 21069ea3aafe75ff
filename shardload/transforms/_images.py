"""What the transforms of pictures share: their base class, and working on some of a batch."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any, TypeAlias

import numpy as np
import torch

from shardload._base.errors import UsageError
from shardload._base.text import listing
from shardload._codecs.stored import PhotoBatch
from shardload._device.transfer import on_device_of
from shardload._views.detection import target_part
from shardload._views.parts import (
    PLACES,
    Part,
    channels_last,
    covers,
    cut,
    delivered,
    first_sample,
    is_pil,
    shape_of,
)
from shardload.transforms._base import Columns, Draws, Transform
from shardload.transforms._forms import as_tensor

#: One tensor of shape (N, ..., H, W), or a list of pictures whose sizes may differ.
Images: TypeAlias = torch.Tensor | list[torch.Tensor]
Target: TypeAlias = dict[str, Any]
_OF_OBJECTS = tuple(entry.name for entry in target_part().entries if entry.objects)
_OF_PICTURES = ("image_id", "size", "orig_size", "original_size", "cost")
#: Gets pictures of one size, which it may overwrite, and their numbers in the batch.
Work: TypeAlias = Callable[[torch.Tensor, np.ndarray], torch.Tensor]

_DEVICE_VALUES = 1 << 24  # at a time, which bounds the float copies
_CPU_VALUES = 1 << 19  # so that they stay in the cache
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class ImageTransform(Transform):
    def forward(self, image: Any, target: Target | None = None) -> Any:
        """Outside the loader: for a picture, a batch or a list, drawing from torch's generator."""
        if _is_a(target, "Mask") and covers(target, as_tensor(image).shape[-2:]):
            mask: Any = target  # as v2's containers pass it
            image, moved = self.forward(image, {"mask": mask})
            if isinstance(moved, Mapping):
                return image, moved["mask"].as_subclass(type(mask))
            return image, [view["mask"].as_subclass(type(mask)) for view in moved]
        batch: Images
        if isinstance(image, list | tuple) and all(
            isinstance(x, torch.Tensor) or is_pil(x) for x in image
        ):
            batch, single = [as_tensor(each).clone() for each in image], False
            if self.moves_pixels() and len({(x.ndim, x.dtype, type(x)) for x in batch}) > 1:
                raise UsageError(
                    f"{self} would move each of these on its own. Pass a picture and its mask as"
                    ' (picture, {"mask": mask}).'
                )
        else:
            single = (image := as_tensor(image)).ndim < 4 or _is_a(image, "Video")
            batch = (image[None] if single else image).clone()
        draws = Draws.from_torch(len(batch))
        columns = Columns(
            [Part("image", role="mask" if _is_a(image, "Mask") else "plain")], [batch]
        )
        if target is not None:
            self._check_target(target, len(batch))
            own = _on_grid(target, batch[0].shape[-2:]) if self.moves_pixels() else {}
            columns = Columns([Part("image"), target_part()], [batch, [{**target, **own}]])
        self.on_columns(columns, draws)
        if target is not None and self.moves_pixels():
            self._check_unknown_keys(target, first_sample(delivered(columns.values[1])))
        result = delivered(columns.values[0])
        result = first_sample(result) if single else result
        return result if target is None else (result, first_sample(delivered(columns.values[1])))

    def __setattr__(self, name: str, value: Any) -> None:
        """An argument that is assigned later is checked and takes effect, as if given at first."""
        kind, own = type(self), vars(self)
        if name in own and kind.__module__.startswith("shardload."):
            taken = inspect.signature(kind).parameters.values()
            names = {each.name for each in taken if each.kind != each.VAR_POSITIONAL} & {*own}
            if name in names:
                made = vars(kind(**{**{key: own[key] for key in names}, name: value}))
                own.update({key: made[key] for key in made.keys() - vars(Transform())})
                return
        super().__setattr__(name, value)

    def _check_target(self, target: Target, pictures: int) -> None:
        if not isinstance(target, Mapping):
            raise UsageError(
                f"{self} takes one picture's target as a dict, and got a {type(target).__name__}."
                ' Pass masks of objects as {"masks": masks}.'
            )
        if pictures > 1 and self.moves_pixels():
            raise UsageError(f"{self} got {pictures} pictures with one target. Call it on each.")
        form = getattr(target.get("boxes"), "format", "XYXY")
        if (form := getattr(form, "value", form)) != "XYXY" and self.moves_pixels():
            raise UsageError(f"{self} moves boxes in the format XYXY. Convert these from {form}.")

    def _check_unknown_keys(self, before: Target, after: Target | list[Target]) -> None:
        """One target cannot show whether a key of the user's belongs to its objects."""
        unknown = {key: x for key, x in before.items() if key not in _OF_OBJECTS + _OF_PICTURES}
        name, count = type(self).__name__, _rows(before.get("boxes"))
        if boxes := [k for k, x in unknown.items() if k in PLACES or _is_a(x, "BoundingBoxes")]:
            raise UsageError(
                f'{name} moves "boxes", but not {listing(boxes)}. Pass boxes under that key.'
            )
        views = [after] if isinstance(after, Mapping) else after
        dropped = any(_rows(view.get("boxes")) != count for view in views)
        if dropped and (stale := [key for key, x in unknown.items() if _rows(x) == count]):
            raise UsageError(
                f"{name} dropped objects, and cannot tell whether {listing(stale)} has a row for"
                f" each. Leave that out of the target. If it has, pass torch.arange({count}) as"
                ' "labels", and index it with what comes back.'
            )

    def extra_repr(self) -> str:
        shown = {k: v for k, v in vars(self).items() if k[0] != "_" and k != "training"}
        return ", ".join(f"{name}={value}" for name, value in shown.items())


def _on_grid(target: Target, size: Sequence[int]) -> Target:
    """The entries that have the picture's size, as tensors."""
    return {
        key: torch.from_numpy(np.array(value))
        if is_pil(value) and shape[0] == 1
        else as_tensor(value)
        for key, value in target.items()
        if key not in _OF_OBJECTS and (shape := shape_of(value) or ())[-2:] == tuple(size)
    }


def _is_a(value: Any, name: str) -> bool:
    """By name, so that torchvision need not be imported."""
    return type(value).__name__ == name


def _rows(value: Any) -> int | None:
    listed = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if listed else None


def sizes_of(images: Images, user: object) -> np.ndarray:
    """Each picture's height and width."""
    if isinstance(images, PhotoBatch):
        return images.sizes
    if isinstance(images, torch.Tensor):
        shapes: list[Any] = [images.shape[1:]] * min(1, images.shape[0])
    else:
        shapes = [x.shape if isinstance(x, torch.Tensor) else () for x in images]
    for shape in dict.fromkeys(shapes):
        if not 2 <= len(shape) == len(shapes[0]) or channels_last(shape[-3:]):
            raise UsageError(
                f"{user} takes pictures of shape (..., channels, height, width), and a sample is"
                f" {tuple(shape) or type(images[shapes.index(shape)]).__name__}. Store them with"
                " the channels first."
            )
    if isinstance(images, torch.Tensor):
        return np.broadcast_to(images.shape[-2:], (len(images), 2))
    return np.array([shape[-2:] for shape in shapes], np.int64).reshape(-1, 2)


def by_frames(images: Images, work: Callable[[Images, np.ndarray | None], Images]) -> Images:
    """`work` gets frames of shape (channels, height, width), whatever dimensions lead them, and
    the number of each one's sample. That is None if the samples are the frames."""
    dense = isinstance(images, torch.Tensor)
    if isinstance(images, PhotoBatch) or not len(images):
        return work(images, None)
    if (images.ndim - 1 if dense else len(images[0].shape)) == 3:  # type: ignore[union-attr]
        return work(images, None)
    leads = [images[0].shape[:-2]] * len(images) if dense else [x.shape[:-2] for x in images]
    counts = [math.prod(lead[:-1]) for lead in leads]
    owners = np.repeat(np.arange(len(images)), counts)
    if isinstance(images, torch.Tensor):
        done = work(images.reshape(len(owners), -1, *images.shape[-2:]), owners)
        if isinstance(done, torch.Tensor):
            return done.reshape(len(images), *leads[0], *done.shape[-2:])
    elif not len(owners):
        return images
    else:
        pairs = (pair for pair in zip(images, counts, strict=True) if pair[1])
        done = work([f for x, n in pairs for f in x.reshape(n, -1, *x.shape[-2:])], owners)
    return [
        torch.stack([*frames]).view(*lead, *frames[0].shape[-2:]) if len(frames) else image
        for image, frames, lead in zip(images, cut(done, counts), leads, strict=True)
    ]


def frame_by_frame(on_batch: Callable[[Any, Any, Draws], Any]) -> Callable[[Any, Any, Draws], Any]:
    """Lets a step for pictures take clips and volumes. A sample's frames share its draws."""

    @wraps(on_batch)
    def on_any(self: Any, batch: Any, draws: Draws) -> Any:
        def work(frames: Images, owners: np.ndarray | None) -> Any:
            return on_batch(self, frames, draws if owners is None else draws.of(owners))

        sizes_of(batch, self)
        return by_frames(batch, work)

    return on_any


def one_of_each_kind(images: Images, user: object) -> list[torch.Tensor]:
    """A picture of each type and number of channels, for checks that must not wait for a draw."""
    sizes_of(images, user)
    some = images[:1] if isinstance(images, torch.Tensor) else images
    return list({(len(image), image.dtype): image for image in some}.values())


def apply_to_chosen(images: Images, chosen: np.ndarray, work: Work) -> Images:
    """The batch with `work` done to the chosen. A tensor is overwritten, so sizes must stay."""
    if isinstance(images, torch.Tensor):
        for numbers in _pieces(np.flatnonzero(chosen), images):
            if numbers[-1] - numbers[0] < len(numbers):
                some = images[numbers[0] : numbers[-1] + 1]
                some.copy_(work(some, numbers))
            else:
                index = on_device_of(images, numbers)
                put(images, index, work(taken(images, index), numbers))
        return images
    alike: dict[object, list[int]] = {}
    for number in np.flatnonzero(chosen).tolist():
        alike.setdefault((images[number].shape, images[number].dtype), []).append(number)
    result = list(images)
    for group in alike.values():
        for numbers in _pieces(np.array(group), images[group[0]][None]):
            done = work(torch.stack([images[number] for number in numbers]), numbers)
            for number, image in zip(numbers, done.contiguous(), strict=True):
                result[number] = image
    return result


def taken(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    rows = _words(values) if _has_words(values) else bits(values)
    return rows.index_select(0, index).view(values.dtype).view(len(index), *values.shape[1:])


def put(values: torch.Tensor, index: torch.Tensor, some: torch.Tensor) -> None:
    rows = _words if _has_words(values) and _has_words(some) else bits
    rows(values).index_copy_(0, index, rows(some))


def has_no_kernels(values: torch.Tensor) -> bool:
    return values.dtype in _SIGNED


def bits(values: torch.Tensor) -> torch.Tensor:
    """The same bits in a type that torch can move about."""
    return values.view(_SIGNED[values.dtype]) if has_no_kernels(values) else values


def floats(images: torch.Tensor) -> torch.Tensor:
    """A copy in the type to calculate in."""
    return images.to(torch.float64 if images.dtype == torch.float64 else torch.float32, copy=True)


def per_picture(like: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    return on_device_of(like, values, like.dtype).view(-1, 1, 1, 1)


def per_channel(like: torch.Tensor, values: Sequence[float]) -> torch.Tensor:
    """What pixels are filled with."""
    if len(values) not in (1, like.shape[1]):
        raise UsageError(
            f"Cannot fill a picture of {like.shape[1]} channel(s) with {tuple(values)}. Give one"
            " number, or one for each channel."
        )
    if not like.is_floating_point() and like.dtype != torch.bool:
        limits = torch.iinfo(like.dtype)
        if min(values) < limits.min or max(values) > limits.max:
            raise UsageError(f"Cannot fill with {tuple(values)}, which {like.dtype} cannot hold.")
    return on_device_of(like, np.array(values, np.float64), like.dtype).view(-1, 1, 1)


def _words(values: torch.Tensor) -> torch.Tensor:
    """Indexing costs as much for a byte as for eight."""
    return values.view(len(values), -1).view(torch.int64)


def _has_words(values: torch.Tensor) -> bool:
    row, start = (n * values.itemsize for n in (values.shape[1:].numel(), values.storage_offset()))
    aligned = not (row % 8 or start % 8 or values.data_ptr() % 8)
    return aligned and values.is_contiguous() and values.numel() > 0 and not values.requires_grad


def _pieces(numbers: np.ndarray, like: torch.Tensor) -> Iterator[np.ndarray]:
    most = _CPU_VALUES if like.is_cpu else _DEVICE_VALUES
    count = max(1, most // max(1, like.shape[1:].numel()))
    return (numbers[start : start + count] for start in range(0, len(numbers), count))
