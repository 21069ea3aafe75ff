"""The parts of a sample: the role of each when a picture is moved, and its values in a batch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from shardload._device.crossing import moved
from shardload._device.nested import tensors_in
from shardload._store.fields import Field

#: A mask keeps its values when it moves. A layer, such as a depth map, is interpolated.
Role: TypeAlias = Literal["picture", "mask", "layer", "boxes", "keypoints", "area", "plain"]
PLACES = {"bbox", "bboxes", "boxes", "keypoints", "masks"}
_PLACE_WORD = re.compile(r"(?i)(\b|_)(b?box(es)?|keypoints|kpts|landmarks|joints)(\b|_)")
_POSE_SIDE = 4  # a matrix up to this size is no grid
_PIECE_BYTES = {"cpu": 1 << 24, "cuda": 1 << 28}

#: One entry per sample: a tensor's first dimension, or a list.
Values: TypeAlias = torch.Tensor | list[Any]
Shape: TypeAlias = tuple[int, ...] | None


@dataclass(frozen=True)
class Part:
    name: str  # empty where the data set gives none
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] | None = None  # None unless all samples share it
    role: Role = "plain"
    #: Whether it is known to hold no NaN.
    complete: bool = False
    #: If a sample's value is a dict, what its keys mean. Any of them may be absent.
    entries: tuple[Part, ...] = ()
    #: Entries with the same name here have a row for each of the same objects. A mask that has
    #: none is the whole picture's.
    objects: str | None = None
    #: For keypoints: their names, for each class that has any.
    point_names: tuple[tuple[str, ...], ...] = ()
    #: Its key, if the sample is a dict.
    key: str | None = None
    #: For the future of a window: the name of the part whose rows it goes on with.
    continues: str | None = None
    #: Of a table: the columns that it holds.
    columns: tuple[str, ...] = ()
    #: The role that it takes under steps that move pixels. "unknown" belongs to the picture's
    #: pixels in a way that we cannot follow, as boxes of an unknown format do.
    placement: Literal["mask", "layer", "unknown"] | None = None
    #: Whether it is stored as lists of frames, whose number may differ between samples.
    has_frames: bool = False
    #: Whether its arrays may differ in any dimension.
    shaped: bool = False
    #: What says what its values mean: a field from each data set that it is read from.
    stored: tuple[Field, ...] = field(default=(), compare=False, repr=False)

    @property
    def follows_picture(self) -> bool:
        return bool(self.entries) or self.role not in ("picture", "plain")

    def joins(self, other: Part) -> bool:
        """Whether the two parts' values can share a batch."""
        alike = (self.dtype, self.shape, self.key) == (other.dtype, other.shape, other.key)
        return alike and bool(self.entries) == bool(other.entries)


def parts_of(columns: Sequence[Any], names: Sequence[Any] = ()) -> tuple[Part, ...]:
    """As far as a batch's values show them. A list's first sample speaks for the others."""
    names = names if len(names) == len(columns) else [""] * len(columns)
    parts = [
        Part(str(name), values.dtype, tuple(values.shape[1:]))
        if isinstance(values, torch.Tensor) and not values.is_nested
        else Part(str(name))
        for name, values in zip(names, columns, strict=True)
    ]
    firsts = [x[0] if isinstance(x, list | tuple) and x else None for x in columns]
    shapes = [part.shape or shape_of(first) for part, first in zip(parts, firsts, strict=True)]
    found = list(with_placements(with_mask(parts, shapes), shapes))
    size = _grid(shapes[0] if shapes else None)
    for number, (part, first) in enumerate(zip(found, firsts, strict=True)):
        if number and part.placement in ("mask", "layer") and first is not None:
            found[number] = replace(part, placement=role_on_grid(part.name, first))
        elif number and part.shape is None and _has_places(columns[number], size):
            found[number] = replace(part, placement="unknown")
    return tuple(found)


def with_mask(parts: Sequence[Part], shapes: Sequence[Shape]) -> tuple[Part, ...]:
    """A part named `mask` that has the first part's height and width is that picture's mask."""
    parts, size = list(parts), _grid(shapes[0] if shapes else None)
    for number, shape in enumerate(shapes):
        if number and shape and shape[-2:] == size and parts[number].name == "mask":
            parts[0] = replace(parts[0], role="picture")
            parts[number] = replace(parts[number], role="mask")
    return tuple(parts)


def with_placements(parts: Sequence[Part], shapes: Sequence[Shape]) -> tuple[Part, ...]:
    """Every part that ends in the first one's height and width lies on its grid."""
    found, size = [], _grid(shapes[0] if shapes else None)
    for number, (part, shape) in enumerate(zip(parts, shapes, strict=True)):
        placement = part.placement
        if not number:
            placement = "mask" if part.name in ("mask", "masks") else placement
        elif shape and shape[-2:] == size:  # a window's rows are not its colours
            row = part.stored[0].shape if part.stored else shape
            placement = placement or _role(part.name, part.dtype, row)
        elif part.role == parts[0].role == "picture" and part.shape is parts[0].shape is None:
            placement = "layer"  # each sample will show
        elif _is_named_for_places(part, shape) or _may_cover(part, shape, size):
            placement = placement or "unknown"
        found.append(replace(part, placement=placement))
    return tuple(found)


def role_on_grid(name: Any, value: Any) -> Literal["mask", "layer"]:
    """Of a tensor, an array or a PIL image."""
    if type(value).__name__ == "Mask":  # by name, so that torchvision need not be imported
        return "mask"
    kind = str(getattr(value, "dtype", "float" if getattr(value, "mode", "") == "F" else "uint8"))
    dtype = torch.float32 if "float" in kind else torch.uint8 if "uint8" in kind else torch.int64
    return _role(str(name), dtype, shape_of(value) or ())


def is_pil(value: Any) -> bool:
    return hasattr(type(value), "getbands")


def shape_of(value: Any) -> Shape:
    if is_pil(value):
        return len(value.getbands()), value.height, value.width
    dense = isinstance(value, torch.Tensor | np.ndarray) and not getattr(value, "is_nested", False)
    return tuple(value.shape) if dense else None


def _role(name: str, dtype: torch.dtype | None, shape: Sequence[int]) -> Literal["mask", "layer"]:
    coloured = dtype == torch.uint8 and tuple(shape[-3:-2]) == (3,)
    smooth = coloured or (dtype is not None and dtype.is_floating_point)
    return "layer" if smooth and "mask" not in name.lower() else "mask"


def _grid(shape: Shape) -> Shape:
    """A picture's height and width."""
    if not shape or len(shape) < 2:
        return None
    return shape[-3:-1] if channels_last(shape[-3:]) else shape[-2:]


def _is_named_for_places(part: Part, shape: Shape) -> bool:
    """As `teacher_boxes` is, or a table's corners, but not `num_boxes` or `attention_masks`."""
    last = (shape if shape is not None else part.stored[0].shape if part.stored else ())[-1:]
    named = _PLACE_WORD.search(part.name) and last and 2 <= last[0] <= 5
    corners = {column.lower().replace("_", "") for column in part.columns} >= {"xmin", "ymin"}
    return part.name in PLACES or bool(named) or corners


def _may_cover(part: Part, shape: Shape, size: Shape) -> bool:
    """As a mask or a photo of another size does, or a field with its channels last."""
    if shape is None or len(shape) < 2:
        return False
    if size and (part.role == "picture" or _is_scaled(shape, size)):
        return True
    return part.name == "mask" or shape[-3:-1] == size


def _is_scaled(shape: Sequence[int], size: Sequence[int]) -> bool:
    """By a whole factor, as latents are, or the target of super-resolution."""
    small, large = sorted((tuple(shape[-2:]), tuple(size)))
    if min(small) <= _POSE_SIDE:
        return False
    factor = round(large[0] / small[0])
    # Scaling rounds a side, but with such slack any square matrix would pass.
    slack = factor if shape[2:] or factor in (2, 4, 8, 16, 32) else 1
    return all(abs(many - factor * few) < slack for many, few in zip(large, small, strict=True))


def covers(value: Any, size: Iterable[int]) -> bool:
    """Whether it has a value for each pixel of a picture of this height and width."""
    return isinstance(value, torch.Tensor) and value.shape[-2:] == tuple(size)


def _has_places(values: Any, size: Shape) -> bool:
    """As a detection target has, in a batch of any form."""
    while isinstance(values, list | tuple) and values:
        values = next((each for each in values if not isinstance(each, list) or each), None)
    if isinstance(values, Mapping) and any(key in values for key in (*PLACES, "mask")):
        return True
    return any(
        type(each).__name__ in ("BoundingBoxes", "KeyPoints") or (size and covers(each, size))
        for each in tensors_in(values)
    )


def channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[0] > 4 and shape[2] in (1, 3, 4)


@dataclass
class PerView:
    """The values of each view of the same samples, while transforms work on them."""

    views: list[Values]


class ViewList(list[Any]):
    """The same in a batch or a sample. Unlike a plain list, it has no entry per sample."""

    per_view = True  # for `collate`, which stands below this

    def to(self, device: torch.device | str) -> ViewList:
        return ViewList(moved(list(self), device))


def delivered(values: Any) -> Any:
    return ViewList(values.views) if isinstance(values, PerView) else values


def sample_count(values: Values | tuple[Any, ...]) -> int:
    return len(values[0] if isinstance(values, ViewList) else values)


def first_sample(values: Values) -> Any:
    return [view[0] for view in values] if isinstance(values, ViewList) else values[0]


def cut(values: Values | PerView, sizes: list[int]) -> list[Any]:
    """Consecutive pieces, without a copy."""
    if isinstance(values, PerView | ViewList):
        pieces = (cut(view, sizes) for view in delivered(values))
        return [ViewList(views) for views in zip(*pieces, strict=True)]
    if isinstance(values, torch.Tensor):
        # Unlike views, these pieces do not share a version counter, so writing to one does not
        # upset autograd about another. They never overlap, which is what makes it safe.
        return list(values.unsafe_split_with_sizes(sizes)) if sizes else []
    start = 0
    return [values[start : (start := start + size)] for size in sizes]


def chained(pieces: Sequence[Values]) -> Values:
    tensors = [piece for piece in pieces if isinstance(piece, torch.Tensor)]
    if len(tensors) == len(pieces) and len({tensor.shape[1:] for tensor in tensors}) == 1:
        return torch.cat(tensors)
    return [sample for piece in pieces for sample in piece]


def in_pieces(
    read: Callable[[Any], list[Values]], indices: Any, sample_bytes: int, device: torch.device
) -> list[Values]:
    """For a `read` that takes much more memory than what it returns."""
    if len(indices) <= (step := max(1, _PIECE_BYTES[device.type] // sample_bytes)):
        return read(indices)
    pieces = [read(indices[start : start + step]) for start in range(0, len(indices), step)]
    return [*map(chained, zip(*pieces, strict=True))]


def as_samples(columns: Sequence[Values]) -> list[tuple[Any, ...]]:
    def entries(values: Values) -> list[Any]:
        if isinstance(values, ViewList):
            return [ViewList(views) for views in zip(*map(entries, values), strict=True)]
        if isinstance(values, list):
            return values
        return [row.squeeze(0) for row in cut(values, [1] * len(values))]

    return list(zip(*map(entries, columns), strict=True))


def as_dicts(columns: Sequence[Values], keys: Sequence[str]) -> list[dict[str, Any]]:
    return [dict(zip(keys, sample, strict=True)) for sample in as_samples(columns)]
