"""Our order, as a batch sampler."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from shardload._errors import UsageError, warn
from shardload._loading.arguments import whole_number
from shardload._loading.costs import costs_for
from shardload._loading.ranks import Ranks, find_ranks
from shardload._loading.rows import identity_of
from shardload._loading.shuffling import shuffle_for, warn_if_scattered
from shardload._order.cursor import Cursor, Ticket
from shardload._order.division import Division
from shardload._order.permutation import derive
from shardload._order.schedule import Schedule
from shardload._order.shuffles import ORDER_VERSION

T = TypeVar("T")


@dataclass
class Pass:
    """One rank's way through one epoch."""

    seed: int
    ticket: Ticket
    schedule: Schedule
    delivered: int = 0  # steps


class RankBatchSampler(torch.utils.data.Sampler[list[int]]):
    """This rank's lists of indices, for `batch_sampler=` of our DataLoader or torch's.

    Over all ranks an epoch has each sample once, and every rank has the same number of batches.
    For 10 samples, `batch_size=2` and no shuffle:

        rank 0 of 2: [0, 2] [4, 6] [8]
        rank 1 of 2: [1, 3] [5, 7] [9]

    `dataset` is anything with a length. `shuffle` is False, True or "blocks". `weights` draws with
    replacement. `num_samples` is an epoch's length over all ranks. `balance` takes a cost per
    sample, and deals each step's samples so that the heaviest rank is light; "auto" uses the costs
    stored with COCO data. Ranks come from the arguments, else from `group` or the default process
    group, else from `RANK` and `WORLD_SIZE`.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        *,
        shuffle: bool | str = False,
        drop_last: bool = False,
        seed: int | None = None,
        weights: Any = None,
        num_samples: int | None = None,
        balance: Any = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
    ) -> None:
        self.dataset, self.drop_last = dataset, bool(drop_last)
        self.batch_size = whole_number(batch_size, "batch_size", least=1)
        self._num_samples = (
            None if num_samples is None else whole_number(num_samples, "num_samples", 1)
        )
        self._seed = None if seed is None else whole_number(seed, "seed", least=None)
        self._drawn_seed: int | None = None
        self._arguments = (shuffle, weights, balance)
        self._given_ranks, self._group = (rank, world_size), group
        self._cursor = Cursor()
        self._size, self._begun = -1, False
        self._fit_to_dataset()
        if rank is not None and world_size is not None:
            self._ranks()

    @property
    def sampler(self) -> RankSamples:
        """The same order sample by sample, where torch's `BatchSampler` has its sampler."""
        return RankSamples(self)

    def __len__(self) -> int:
        """Batches in a whole epoch, also when the next pass resumes in the middle of one."""
        return self._division().steps

    def __iter__(self) -> Iterator[list[int]]:
        current = self._begin()
        yield from self._counted(current, current.schedule.batches())

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Without this, each pass is a new one."""
        self._cursor.set_epoch(whole_number(epoch, "epoch", least=0))

    def state_dict(self) -> dict[str, Any]:
        """A few JSON values, equal on all ranks, that count the samples handed over so far."""
        cursor = self._cursor.place
        moving = {"seed": self._current_seed(), "epoch": cursor.epoch, "position": cursor.position}
        return {**self._fixed_state(), **moving}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Let the next pass go on from that state, on any number of ranks and any batch size."""
        fixed = self._fixed_state()
        if not isinstance(state, Mapping) or not {*fixed, "seed", "epoch", "position"} <= {*state}:
            raise UsageError("This is no state from the state_dict() of a shardload loader.")
        for key, remedy in (
            ("order_version", "Upgrade shardload."),
            ("data", "It is from other data: open the same data set, split and subset."),
            ("shuffle", "Use the same shuffle= and weights=; blocks differ for a path and a URL."),
            ("samples", "Use the same num_samples=."),
        ):
            if state[key] != fixed[key]:
                raise UsageError(
                    f"The state has {key}={state[key]!r}, and this loader has {fixed[key]!r}."
                    f" {remedy} To start the epoch afresh instead, call set_epoch."
                )
        epoch = whole_number(state["epoch"], "The state's epoch", least=0)
        position = whole_number(state["position"], "The state's position", least=0)
        if position > self._length:
            raise UsageError(f"The state's position {position:,} lies beyond the epoch's end.")
        self._seed = whole_number(state["seed"], "The state's seed", least=None)
        self._cursor.restore(epoch, position)

    def _begin(self, devices: int = 1) -> Pass:
        if not self._begun:
            self._begun = True
            warn_if_scattered(self.dataset, self._arguments[0])
        if self._cursor.peeks_in_a_row == 5 and self._arguments[0]:
            warn(
                "When divided, a pass that ends after one batch is a peek, so next(iter(loader))"
                " gives the same batch each time. Keep one iterator, or call set_epoch."
            )
        ticket = self._cursor.begin()
        schedule = self._schedule(ticket.epoch, ticket.position, devices)
        return Pass(self._current_seed(), ticket, schedule)

    def _counted(self, current: Pass, batches: Iterable[T]) -> Iterator[T]:
        """Move the cursor as each of the pass's batches is handed over."""
        cursor, division = self._cursor, current.schedule.division
        try:
            for batch in batches:
                current.delivered += 1
                cursor.hand_over(current.ticket, division, current.delivered)
                yield batch
            cursor.exhaust(current.ticket)
        finally:
            cursor.drop(current.ticket)

    def _schedule(self, epoch: int, position: int, devices: int = 1) -> Schedule:
        division = self._division()
        division = replace(division, start=position, spread=division.ranks * devices > 1)
        key, shuffle = derive("order", self._current_seed(), epoch), self._shuffle
        rank = self._ranks().rank
        return Schedule(
            shuffle.order(key), division, rank, devices, self._costs, shuffle.ahead(key)
        )

    def _division(self) -> Division:
        self._fit_to_dataset()
        ranks = self._ranks().size
        return Division(self._length, self.batch_size, ranks, self.drop_last, spread=ranks > 1)

    def _fit_to_dataset(self) -> None:
        """Torch's samplers follow a data set that grows between epochs, so this one does."""
        if self._size != len(self.dataset):
            shuffle, weights, balance = self._arguments
            self._length = self._num_samples or len(self.dataset)
            self._shuffle = shuffle_for(self.dataset, shuffle, weights, self._length)
            self._costs = costs_for(self.dataset, balance)
            self._size = len(self.dataset)
            self.__dict__.pop("_identity", None)

    def _ranks(self) -> Ranks:
        return find_ranks(*self._given_ranks, self._group)

    def _current_seed(self) -> int:
        if self._seed is not None:
            return self._seed
        if self._ranks().size > 1:
            return 0  # the ranks' global generators may differ
        if self._drawn_seed is None:
            self._drawn_seed = draw_seed(None)
        return self._drawn_seed

    @cached_property
    def _identity(self) -> str:
        return identity_of(self.dataset)

    def _fixed_state(self) -> dict[str, Any]:
        self._fit_to_dataset()
        return {
            "order_version": ORDER_VERSION,
            "data": self._identity,
            "shuffle": self._shuffle.describe(),
            "samples": self._length,
        }


class RankSamples(torch.utils.data.Sampler[int]):
    """The indices of a `RankBatchSampler`'s next pass. Looking at them moves nothing."""

    def __init__(self, batches: RankBatchSampler) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return self._batches._division().count(self._batches._ranks().rank)

    def __iter__(self) -> Iterator[int]:
        for run in self._batches._schedule(*self._batches._cursor.upcoming()).runs():
            yield from run.indices.tolist()

    def set_epoch(self, epoch: int) -> None:
        self._batches.set_epoch(epoch)


def draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(1 << 53, (), generator=generator, device=device))  # exact in any JSON
