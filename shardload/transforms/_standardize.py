"""Centre and scale a table's columns."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from shardload._errors import UsageError
from shardload.transforms._base import Draws, Tilewise, Transform, tiles


class Standardize(Transform):
    """`(x - center) / scale` for each column, with 0 for NaN.

    The statistics come from exactly the rows of `dataset`, for `field` or else its first one.
    `center` is "mean" or "median" (exact; the lower of two middle values, as in `torch.median`).
    The scale is the standard deviation, or 1 where that is 0. `group_size` pools that many
    neighbouring columns. Pictures are treated per channel.

    The statistics are buffers. For inference, `Standardize()` takes them by `load_state_dict`.
    """

    center: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self,
        dataset: Any = None,
        center: str = "mean",
        group_size: int | None = None,
        field: str | None = None,
    ) -> None:
        super().__init__()
        if center not in ("mean", "median"):
            raise UsageError(f'center is {center!r}; expected "mean" or "median".')
        found = (torch.empty(0), torch.empty(0))
        if dataset is not None:
            found = _measure(dataset, center, 1 if group_size is None else group_size, field)
        self.register_buffer("center", found[0])
        self.register_buffer("scale", found[1])
        self.register_load_state_dict_pre_hook(_make_room)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """For one sample or a batch."""
        center, scale = self._fitted_to(x)
        exact = x if x.is_floating_point() else x.to(center.dtype)
        result = ((exact - center) / scale).nan_to_num(0.0, math.inf, -math.inf)
        return result.to(x.dtype) if x.is_floating_point() else result

    def on_batch(self, batch: Any, draws: Draws, may_have_nan: bool = True) -> Any:
        if not isinstance(batch, torch.Tensor):
            return [self(sample) for sample in batch]
        if batch.requires_grad or not (tilewise := self.tilewise(batch, may_have_nan)):
            return self(batch)
        for tile in tiles(batch):
            tilewise.apply(tile, tile)
        return batch

    def tilewise(self, like: torch.Tensor, may_have_nan: bool) -> Tilewise | None:
        """For batches like that one, if they have the type of the statistics."""
        center, scale = self._fitted_to(like)

        def apply(source: torch.Tensor, out: torch.Tensor) -> None:
            torch.sub(source, center, out=out).div_(scale)
            if may_have_nan:
                out.nan_to_num_(0.0, math.inf, -math.inf)

        return Tilewise(like.dtype, apply) if like.dtype == center.dtype else None

    def _fitted_to(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        shape = self.center.shape
        if not self.center.numel():
            raise UsageError("This Standardize has no statistics. Give it a data set or a state.")
        found = x.shape[x.ndim - len(shape) :]
        per_channel = len(shape) == len(found) == 3 and shape == (found[0], 1, 1)
        if found != shape and not per_channel:
            raise UsageError(
                f"Standardize was measured on samples of shape {tuple(shape)}, and got a tensor"
                f" of shape {tuple(x.shape)}. Apply it before anything that reshapes."
            )
        center, scale = (t.to(x.device, non_blocking=x.is_cuda) for t in (self.center, self.scale))
        return center, scale


def _make_room(module: Standardize, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
    """Let an empty `Standardize()` take statistics of any shape."""
    for name in ("center", "scale"):
        if prefix + name in state and not getattr(module, name).numel():
            setattr(module, name, state[prefix + name].to(module.center.device, copy=True))


def _measure(
    dataset: Any, center: str, group_size: int, name: str | None
) -> tuple[torch.Tensor, torch.Tensor]:
    dataset = _unwrapped(dataset)
    stats = dataset.stats(name)
    field = dataset.fields[name or dataset.field_names[0]]
    if not isinstance(group_size, int) or group_size < 1 or stats.count.size % group_size:
        raise UsageError(
            f"group_size is {group_size!r}; expected a divisor of the {stats.count.size:,}"
            f" columns of field {field.name!r}."
        )
    if not len(dataset):
        raise UsageError("Standardize needs at least one row to measure; the data set is empty.")
    if (infinite := np.flatnonzero(np.isinf(stats.min) | np.isinf(stats.max))).size:
        column = field.columns[infinite[0]] if field.columns else int(infinite[0])
        raise UsageError(
            f"Column {column!r} of field {field.name!r} holds an infinity, so it has no deviation."
            " Convert with --missing inf --missing=-inf, or --drop the column."
        )
    groups = stats.grouped(group_size)
    centers = groups.mean if center == "mean" else dataset._view.medians(field, groups)
    shape = (-1, 1, 1) if field.kind == "pixels" else field.shape
    dtype = torch.float64 if field.type == "float64" else torch.float32

    def per_column(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.repeat(values, group_size).reshape(shape)).to(dtype)

    varies = (groups.min < groups.max) & (groups.std > 0)  # rounding leaves a constant some spread
    centers = np.where(varies, centers, np.nan_to_num(groups.min))
    return per_column(centers), per_column(np.where(varies, groups.std, 1))


def _unwrapped(dataset: Any) -> Any:
    if type(dataset) is Subset:
        return _unwrapped(dataset.dataset).subset(dataset.indices)
    if not hasattr(dataset, "_view"):
        raise UsageError(
            f"Standardize measures a shardload Dataset, and got a {type(dataset).__name__}."
            " Make one with shardload.convert({'x': x, 'y': y}, out=...)."
        )
    return dataset
