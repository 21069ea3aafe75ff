"""One rank's samples for one pass, and where a loader stands before, during and after it."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardload._order.division import Division, cut_evenly, deal
from shardload._order.shuffles import Order

#: From indices to their (height, width, extra) costs.
Costs: TypeAlias = Callable[[np.ndarray], np.ndarray]


class MixedBatch(list[int]):
    """By this, a mixture inside torch's loader knows that the indices keep its shares."""


@dataclass(frozen=True)
class Run:
    """Consecutive steps, end to end."""

    indices: np.ndarray
    positions: np.ndarray  # in the epoch; they key the transforms' draws
    sizes: np.ndarray  # [step, device]

    def part(self, first: int, last: int) -> "Run":
        samples = slice(self.sizes[:first].sum(), self.sizes[:last].sum())
        return Run(self.indices[samples], self.positions[samples], self.sizes[first:last])


@dataclass(frozen=True)
class Schedule:
    order: Order
    division: Division
    rank: int
    devices: int = 1
    costs: Costs | None = None
    ahead: Order | None = None
    parts: Order | None = None  # of a mixture
    lead: int = 0  # the step that comes first, out of its turn
    consecutive: bool = False  # the ranks' batches, end to end, are in the step's order

    @property
    def steps(self) -> int:
        return self.division.steps

    def run(self, first: int, last: int) -> Run:
        if not (lead := self.lead) or first > lead:
            positions, sizes = self._dealt(first, last)
        else:
            spans = [(lead, lead + 1)] if first == 0 else []
            spans += [(max(first - 1, 0), min(last - 1, lead)), (lead + 1, last)]
            pieces = [self._dealt(start, stop) for start, stop in spans if start < stop]
            positions, sizes = map(np.concatenate, zip(*pieces, strict=True))
        return Run(self.order(positions), positions, sizes)

    def runs(self) -> Iterator[Run]:
        """The whole pass, in runs of a few thousand samples."""
        stride = max(
            1, 4096 // (self.division.batch_size * (self.division.ranks if self.costs else 1))
        )
        for first in range(0, self.steps, stride):
            yield self.run(first, min(first + stride, self.steps))

    def batches(self) -> Iterator[list[int]]:
        for run in self.runs():
            indices, start = run.indices.tolist(), 0
            for size in run.sizes.sum(axis=1).tolist():
                batch = indices[start : (start := start + size)]
                yield MixedBatch(batch) if self.parts else batch

    def _dealt(self, first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
        sizes = cut_evenly(self.division.sizes(self.rank, first, last), self.devices)
        if self.consecutive:
            return self.division.blocks(self.rank, first, last), sizes
        if self.costs and self.division.ranks * self.devices > 1:
            steps = [self._balanced(step, self.costs) for step in range(first, last)]
            return np.concatenate([np.empty(0, np.int64), *steps]), sizes
        if self.parts and self.division.ranks > 1:
            return self._dealt_by_part(first, last, self.parts), sizes
        return self.division.positions(self.rank, first, last), sizes

    def _dealt_by_part(self, first: int, last: int, parts: Order) -> np.ndarray:
        """In the order's own turns, one of two ranks would get all of one of two equal parts."""
        division, positions = self.division, self.division.positions(None, first, last)
        edges = np.array([division.dealt_before(step) for step in range(first, last + 1)])
        steps = np.repeat(np.arange(first, last), np.diff(edges))
        cards = np.lexsort((parts(positions), steps))
        # Each step starts with another rank, except the last, whose counts may differ.
        turn = (steps + division.start // division.global_batch) * (steps < self.steps - 1)
        return positions[
            np.sort(cards[(np.arange(len(cards)) + turn) % division.ranks == self.rank])
        ]

    def _balanced(self, step: int, costs: Costs) -> np.ndarray:
        """Every rank forms the whole step, deals it in the same way, and keeps its own parts."""
        positions = self.division.positions(None, step, step + 1)
        per_rank = cut_evenly(np.array([len(positions)]), self.division.ranks)[0]
        part_of = deal(costs(self.order(positions)), cut_evenly(per_rank, self.devices).ravel())
        mine = np.flatnonzero(part_of // self.devices == self.rank)
        return positions[mine[np.argsort(part_of[mine], kind="stable")]]


class Place(NamedTuple):
    epoch: int = 0
    position: int = 0  # what all ranks together have been handed
    interrupted: bool = False


class Ticket(NamedTuple):
    number: int  # once a later pass counts, an earlier one no longer moves the cursor
    epoch: int
    position: int
    shared: bool  # with other ranks
    again: bool  # it takes the place of a pass that was left unfinished


#: A place, or the steps of a pass that lead to one. Few of those are ever looked at.
_Steps: TypeAlias = tuple[Ticket, Division, int, int]
_Reached: TypeAlias = Place | _Steps


class Cursor:
    """
    | after | the cursor is at | the next pass starts at |
    |---|---|---|
    | a pass's last batch | the next epoch's start | the same |
    | some of its batches | just after them | the next epoch's start, unless `again` |
    | a look: one batch of a shared pass | where it was before | as before |
    | a look: one batch from a restored position | just after it | as before |
    | a pass that was left inside another | where the outer one is | the next epoch's start |
    | `restore` or `set_epoch` | what they say | the same |
    """

    def __init__(self) -> None:
        self._settled: _Reached = Place()
        self._look: tuple[Ticket, _Reached] | None = None  # until a second batch is asked for
        self._open: dict[int, _Steps] = {}  # the passes under way, by number
        self._outer: _Steps | None = None
        self._issued = self._counting = self._restored = 0
        self._looks, self._pinned = 0, False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}

    @property
    def place(self) -> Place:
        return _place(self._look[1] if self._look else self._outer or self._settled)

    @property
    def epochs(self) -> set[int]:
        """The earlier ones that its place may yet be in."""
        return {self.place.epoch, *(steps[0].epoch for steps in self._open.values())}

    @property
    def looks(self) -> int:
        """In a row. After `set_epoch` none counts, so that a pass always starts alike."""
        return 0 if self._pinned else self._looks

    @property
    def earliest(self) -> int:
        """The first epoch that no pass has finished."""
        return _place(self._settled).epoch

    @property
    def is_between_epochs(self) -> bool:
        return not (self._open or _place(self._settled).position)

    @property
    def unfinished(self) -> Ticket | None:
        """The latest pass that counts, if it has not come to its end."""
        reached = self._settled
        return None if isinstance(reached, Place) or not _place(reached).interrupted else reached[0]

    def upcoming(self) -> tuple[int, int]:
        epoch, position, interrupted = _place(self._settled)
        return (epoch + 1, 0) if interrupted else (epoch, position)

    def restore(self, epoch: int, position: int) -> None:
        self._restored = self._issued = self._issued + 1
        self._open = {}
        self._settle(self._issued, Place(epoch, position))

    def set_epoch(self, epoch: int) -> None:
        """Naming the epoch that comes next anyway keeps a restored position in it."""
        upcoming, position = self.upcoming()
        self.restore(epoch, position if epoch == upcoming else 0)
        self._pinned = True

    def begin(self, shared: bool, again: Ticket | None = None) -> Ticket:
        self._issued += 1
        epoch, position = (again.epoch, again.position) if again else self.upcoming()
        return Ticket(self._issued, epoch, position, shared, again is not None)

    def hand_over(self, ticket: Ticket, schedule: Schedule, steps: int) -> None:
        """The pass is about to have delivered this many steps."""
        if (number := ticket.number) < self._restored:
            return
        place = self._open[number] = ticket, schedule.division, schedule.lead, steps
        if number < self._counting:
            if self.unfinished and self._counting not in self._open:
                self._outer = place
        elif steps > 1 or not (ticket.shared or ticket.position):
            looks = self._looks  # those in the middle of a pass differ from each other too
            self._settle(number, place)
            if looks and 2 < steps < schedule.steps:
                self._looks = looks
        else:
            self._look = ticket, place

    def exhaust(self, ticket: Ticket) -> None:
        """The pass was asked for more than it had, so it was no look."""
        self._settle(ticket.number, Place(ticket.epoch + 1))

    def drop(self, ticket: Ticket, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting():  # Python may have emptied this module, but not the default above
            return
        if self._look and self._look[0] == ticket:
            self._look, self._looks = None if ticket.shared else self._look, self._looks + 1
        if (own := self._open.pop(ticket.number, None)) and self.unfinished == ticket:
            self._outer = next((x for x in self._open.values() if _is_around(x, own)), None)
            self._looks = 0
        if ticket.again and self.unfinished == ticket:  # a look in the middle of a pass
            self._counting = self._restored

    def _settle(self, number: int, place: _Reached) -> None:
        if number >= self._counting:
            self._counting, self._settled, self._look = number, place, None
            self._looks, self._pinned, self._outer = 0, False, None


def _is_around(other: _Steps, left: _Steps) -> bool:
    """Whether it is the loop that has taken a look, and no iterator that is merely kept."""
    (ticket, division, _, steps), (look, *_, taken) = other, left
    if taken == 1:
        return steps > 1 or ticket.number == look.number - 1
    return taken < steps < division.steps


def _place(reached: _Reached) -> Place:
    if isinstance(reached, Place):
        return reached
    ticket, division, lead, steps = reached
    if steps >= division.steps:
        return Place(ticket.epoch + 1)
    steps -= steps <= lead  # a resume may then repeat the one out of turn, and skips none
    return Place(ticket.epoch, division.start + division.dealt_before(steps), True)
