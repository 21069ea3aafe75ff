"""What the loader needs of a batched transform."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from shardload._device.transfer import Tilewise
from shardload._order.permutation import derive, uniform
from shardload._views.parts import Part


@dataclass(frozen=True)
class Draws:
    """Random numbers that depend only on the seed, the epoch and each sample's position in it."""

    key: int
    positions: np.ndarray

    @staticmethod
    def from_torch(count: int) -> Draws:
        """Outside the loader, there is only torch's generator to go by."""
        return Draws(int(torch.randint(1 << 62, (), device="cpu")), np.arange(count))

    def named(self, *purpose: int | str) -> Draws:
        """Draws for the same samples that are unrelated to these."""
        return Draws(derive(self.key, *purpose), self.positions)

    def uniform(self, *purpose: int | str) -> np.ndarray:
        """One float64 in [0, 1) per sample."""
        return uniform(self.positions, derive(self.key, *purpose))

    def attempts(self, purpose: str, attempts: range, bounds: Sequence[float]) -> np.ndarray:
        """A row of `between(bounds, purpose, attempt)` for each attempt."""
        keys = np.array([[derive(self.key, purpose, each)] for each in attempts], np.uint64)
        return bounds[0] + uniform(self.positions, keys) * (bounds[1] - bounds[0])

    def between(self, bounds: Sequence[float], *purpose: int | str) -> np.ndarray:
        return bounds[0] + self.uniform(*purpose) * (bounds[1] - bounds[0])

    def below(self, bound: int | np.ndarray, *purpose: int | str) -> np.ndarray:
        return (self.uniform(*purpose) * bound).astype(np.int64)

    def corners(self, room: np.ndarray) -> np.ndarray:
        """The top and left of a window that has this much room to move, down and across."""
        return np.stack([self.below(room[:, axis] + 1, "corner", axis) for axis in (0, 1)], axis=1)

    def of(self, numbers: np.ndarray | slice) -> Draws:
        """The same draws, for some of the samples."""
        return Draws(self.key, self.positions[numbers])


def first_that_fits(
    shapes: np.ndarray,
    waiting: np.ndarray,
    tried: Callable[[np.ndarray, range], tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Gives the waiting samples the first shape that fits in ten attempts, and returns the rest.

    `tried` gives heights and widths, and whether they fit, by attempt and sample.
    """
    for attempts in (range(1), range(1, 10)):  # most fit at once, and the others cost few calls
        if len(waiting):
            found, fits = tried(waiting, attempts)
            some = np.flatnonzero(any_fits := fits.any(axis=0))
            shapes[waiting[some]] = found[:, fits.argmax(axis=0)[some], some].T
            waiting = waiting[~any_fits]
    return waiting


@dataclass
class Columns:
    """Many samples, part by part. Each step replaces the values that it changes."""

    parts: Sequence[Part]
    values: list[Any]
    as_stored: bool = False  # no step has run yet

    @property
    def followers(self) -> list[int]:
        """The parts that must move with the picture, which is the first."""
        return [n for n, part in enumerate(self.parts) if n and part.follows_picture]

    @property
    def has_targets(self) -> bool:
        """Pictures with a dict each stay a list, as detection models take them."""
        return any(part.entries for part in self.parts)


class Transform(nn.Module):
    #: Keys its random draws, on which stored loader states depend. It is the class's name, so a
    #: class that is renamed must give its old one: `class New(Transform, key="Old")`.
    draws_key: ClassVar[str] = "Transform"
    #: Whether it takes a `PhotoBatch`, of which it decodes what it needs. It is not inherited.
    takes_files: ClassVar[bool] = False

    def __init_subclass__(
        cls, key: str | None = None, takes_files: bool = False, **keywords: Any
    ) -> None:
        super().__init_subclass__(**keywords)
        cls.draws_key, cls.takes_files = key or cls.__name__, takes_files
        if "while_reading" not in vars(cls):  # it may not do what the inherited shortcut does
            cls.while_reading = Transform.while_reading  # type: ignore[method-assign]

    def on_batch(self, batch: Any, draws: Draws) -> Any:
        """Transform each sample on its own. Runs in several threads at once, and may overwrite
        `batch`, which can hold many steps' samples."""
        raise NotImplementedError

    def on_columns(self, columns: Columns, draws: Draws) -> None:
        columns.values[0] = self.on_batch(columns.values[0], draws)

    def check_parts(self, parts: Sequence[Part]) -> None:
        """Refuse samples to which this cannot do what the user means."""

    def moves_pixels(self) -> bool:
        return False

    def while_reading(self, parts: Sequence[Part]) -> Tilewise | None:
        """The same, for a few samples of the first part on the CPU, if it can be done so."""
        return None


def one_sample(part: Part) -> torch.Tensor:
    """A batch like those of a part that has one shape."""
    return torch.empty((1, *(part.shape or ())), dtype=part.dtype, device="cpu")


def stacked_if_alike(batch: Any) -> Any:
    if type(batch) is list and all(isinstance(sample, torch.Tensor) for sample in batch):
        return torch.stack(batch) if len({sample.shape for sample in batch}) == 1 else batch
    return batch
