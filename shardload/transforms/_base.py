"""What the loader needs of a batched transform."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from shardload._order.permutation import derive, uniform

_TILE_VALUES = 1 << 19  # for each thread that works on it


@dataclass(frozen=True)
class Draws:
    """Random numbers that depend only on the seed, the epoch and each sample's position in it."""

    key: int
    positions: np.ndarray

    def named(self, *purpose: int | str) -> Draws:
        """Draws for the same samples that are unrelated to these."""
        return Draws(derive(self.key, *purpose), self.positions)

    def uniform(self, *purpose: int | str) -> np.ndarray:
        """One float64 in [0, 1) per sample."""
        return uniform(self.positions, derive(self.key, *purpose))


class Tilewise(NamedTuple):
    """A transform that keeps the shape, for a few samples at a time."""

    dtype: torch.dtype  # of the result
    #: Takes the samples and the tensor to fill. If they are of one type, they may be one tensor.
    apply: Callable[[torch.Tensor, torch.Tensor], None]


class Transform(nn.Module):
    def on_batch(self, batch: Any, draws: Draws) -> Any:
        """Transform each sample on its own. Runs in several threads at once, and may overwrite
        `batch`, which can hold many steps' samples."""
        raise NotImplementedError


def tiles(batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """On the CPU, pieces that stay in the processor's cache through several passes."""
    if not batch.is_cpu or not batch.numel():
        return (batch,)
    return batch.split(max(1, _TILE_VALUES * torch.get_num_threads() * len(batch) // batch.numel()))
