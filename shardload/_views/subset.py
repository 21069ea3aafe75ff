"""`ds.subset` and torch's `Subset`: some of a source's samples."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash

from shardload._views.shards import Shards, shards_in
from shardload._views.source import Holder, Moved, Source, View, as_indices, identity_of


class Subset(View):
    def __init__(self, whole: Source, given: Any) -> None:
        super().__init__(whole)
        self._whole, self._given = whole, given
        self._indices: np.ndarray | None = None  # in the parent, where they differ from ours
        if self.readable or shards_in(whole):  # other data sets may take any keys
            self._given = _as_array(given)
            # Indexing gives a sample one more dimension if its index has one, as from `nonzero`.
            self.readable &= self._given.ndim == 1
        if self.readable or shards_in(whole):  # which may have changed
            rows = self._given[:, 0] if self._given.shape[1:] == (1,) else self._given
            self._indices = as_indices(rows, len(whole))
            if isinstance(shards := whole.simplest(), Shards):  # a cache then holds these alone
                self.parent, self._indices = shards.subset(self._indices), None

    def __len__(self) -> int:
        return len(self._given)

    @cached_property
    def identity(self) -> str:
        try:
            given = _as_array(self._given).astype(np.int64).tobytes()
        except (TypeError, ValueError):  # keys that are no numbers
            given = " ".join(map(str, self._given)).encode()
        digest = xxhash.xxh3_64_hexdigest(given)
        return identity_of(len(self), "Subset", self._whole.identity, digest)

    def in_parent(self, indices: np.ndarray) -> np.ndarray:
        return indices if self._indices is None else self._indices[indices]

    def simplest(self) -> Source:
        return self if self.parent is self._whole else self.parent

    def rebuilt(self, change: Callable[[Source], Source]) -> Source:
        return Subset(change(self._whole), self._given)

    def covered(self, indices: np.ndarray | None, name: str = "") -> list[Holder]:
        own = self._indices if indices is None else self.in_parent(indices)
        return self.parent.covered(own, name)

    def earlier(self) -> Iterator[tuple[Source, Moved]]:
        for whole, moved in self._whole.earlier():
            if moved is None and (self._given >= 0).all():
                kept = np.flatnonzero(self._given < len(whole))
                yield Subset(whole, self._given[kept]), kept.take


class Slice(View):
    """Evenly spaced samples, which need no list of them."""

    def __init__(self, parent: Source, taken: range) -> None:
        super().__init__(parent)
        self._taken, self.takes_tensors = taken, parent.takes_tensors

    def __len__(self) -> int:
        return len(self._taken)

    @property
    def identity(self) -> str:
        return identity_of(len(self), "Stretch", self.parent.identity, repr(self._taken))

    def in_parent(self, indices: Any) -> Any:
        return indices * self._taken.step + self._taken.start

    def earlier(self) -> Iterator[tuple[Source, Moved]]:
        for parent, moved in self.parent.earlier():
            taken = self._taken  # which may reach into the appended rows
            if taken.step > 0:
                taken = range(taken.start, min(taken.stop, len(parent)), taken.step)
            ends = np.array([0, *taken[:1], *taken[-1:]])
            if ends.max() < len(parent) and (not moved or (moved(ends) == ends).all()):
                yield Slice(parent, taken), None

    def shard_edges(self) -> np.ndarray | None:
        if self._taken.step < 0 or (edges := self.parent.shard_edges()) is None:
            return None
        return np.clip(-((self._taken.start - edges) // self._taken.step), 0, len(self))


def _as_array(indices: Any) -> np.ndarray:
    """A copy, since the user may change them."""
    return np.array(indices.cpu().numpy() if isinstance(indices, torch.Tensor) else indices)
