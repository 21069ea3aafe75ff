"""How an epoch's positions are divided into steps, and among ranks and devices."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardload._order.packing import ranges

_MAX_SWAP_PAIRS = 1 << 18  # beyond this, parts are so large that dealing by size evens them out


@dataclass(frozen=True)
class Division:
    """Positions from `start` to `length` are dealt like cards, one to each rank per round.

    A step is `batch_size` rounds. With `spread`, a short last step shares the rounds of the one
    before it. For 21 positions, 2 ranks and a batch size of 4:

    | | step 0 | step 1 | step 2 |
    |---|---|---|---|
    | rank 0 | 0 2 4 6 | 8 10 12 | 14 16 18 20 |
    | rank 1 | 1 3 5 7 | 9 11 13 | 15 17 19 |

    Only where a rank would have an empty batch is the last round filled with repeats.
    """

    length: int
    batch_size: int
    ranks: int = 1
    drop_last: bool = False
    spread: bool = False
    start: int = 0

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.ranks

    @cached_property
    def steps(self) -> int:
        whole, tail = divmod(self.length - self.start, self.global_batch)
        return whole + (tail > 0 and not self.drop_last)

    @cached_property
    def dealt(self) -> int:
        """Samples over all ranks, repeats included."""
        if self.drop_last or not self.steps:
            return self.steps * self.global_batch
        return max(self.length - self.start, (self._last_step_round + 1) * self.ranks)

    def dealt_before(self, step: int) -> int:
        if step >= self.steps:
            return self.dealt
        rounds = self._last_step_round if step == self.steps - 1 else step * self.batch_size
        return rounds * self.ranks

    def count(self, rank: int) -> int:
        return len(range(rank, self.dealt, self.ranks))

    def sizes(self, rank: int, first: int, last: int) -> np.ndarray:
        """The rank's batch sizes in the steps from `first` up to `last`."""
        sizes = np.full(last - first, self.batch_size)
        for step in range(max(first, self.steps - 2), last):
            sizes[step - first] = len(self._cards(rank, step, step + 1))
        return sizes

    def positions(self, rank: int | None, first: int, last: int) -> np.ndarray:
        """The rank's positions in those steps; with `None`, all ranks'."""
        span = self._cards(rank, first, last)
        if span.stop <= self.length - self.start:
            return np.arange(self.start + span.start, self.start + span.stop, span.step)
        return self.start + np.arange(span.start, span.stop, span.step) % (self.length - self.start)

    def blocks(self, rank: int, first: int, last: int) -> np.ndarray:
        """Like `positions`, with each step cut into consecutive parts of the same sizes."""
        edges = np.array([self.dealt_before(step) for step in range(first, last + 1)])
        each, more = np.divmod(np.diff(edges), self.ranks)
        cards = ranges(edges[:-1] + rank * each + np.minimum(rank, more), each + (rank < more))
        return self.start + cards % (self.length - self.start)

    def _cards(self, rank: int | None, first: int, last: int) -> range:
        cards = range(self.dealt_before(first), self.dealt_before(last))
        return cards if rank is None else cards[rank :: self.ranks]

    @cached_property
    def _last_step_round(self) -> int:
        even = (self.steps - 1) * self.batch_size
        if self.drop_last or not self.spread or self.steps < 2:
            return even
        before = even - self.batch_size
        shared = (self.length - self.start) // self.ranks - before
        return before + (shared + 1) // 2


def cut_evenly(sizes: np.ndarray, parts: int) -> np.ndarray:
    """One row of `parts` counts for each size, the larger counts first."""
    return (sizes[:, None] + np.arange(parts - 1, -1, -1)) // parts


def deal(costs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each sample, its part."""
    height, width, extra = costs.T
    parts = np.repeat(np.arange(len(counts)), counts)
    turn = np.concatenate([np.arange(count) for count in counts])
    snaking = parts[np.lexsort((np.where(turn % 2, -parts, parts), turn))]
    starts = [_assigned(np.argsort(-(height * width + extra), kind="stable"), snaking)]
    if height.any():  # alike shapes together
        starts.append(_assigned(np.lexsort((height, height - width)), parts))
    best = min((_improved(costs, counts, start) for start in starts), key=lambda found: found[0])
    return best[1]


def _assigned(samples: np.ndarray, parts: np.ndarray) -> np.ndarray:
    part_of = np.empty_like(parts)
    part_of[samples] = parts
    return part_of


def _improved(
    costs: np.ndarray, counts: np.ndarray, part_of: np.ndarray
) -> tuple[tuple[int, int], np.ndarray]:
    """Swap samples out of the heaviest part while that helps. Returns (heaviest, total) too."""
    swaps = 4 * len(counts) if counts.max() * len(costs) <= _MAX_SWAP_PAIRS else 0
    while True:
        loads, rest = _loads(costs, counts, part_of)
        heaviest = int(loads.argmax())
        inside, outside = np.flatnonzero(part_of == heaviest), np.flatnonzero(part_of != heaviest)
        if not (swaps and len(inside) and len(outside)):
            break
        worst = np.maximum(
            _load_with(counts[heaviest], rest[inside, None], costs[None, outside]),
            _load_with(counts[part_of[outside]], rest[None, outside], costs[inside, None]),
        )
        if worst.min() >= loads[heaviest]:
            break
        leaving, entering = divmod(int(worst.argmin()), len(outside))
        part_of[inside[leaving]], part_of[outside[entering]] = part_of[outside[entering]], heaviest
        swaps -= 1
    return (int(loads.max()), int(loads.sum())), part_of


def _loads(
    costs: np.ndarray, counts: np.ndarray, part_of: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each part's cost; and for each sample, its part's (height, width, extra) without it."""
    whole, rest = np.zeros((3, len(counts)), np.int64), np.empty_like(costs)
    np.add.at(whole[2], part_of, costs[:, 2])
    rest[:, 2] = whole[2, part_of] - costs[:, 2]
    for axis in (0, 1):
        side, second = costs[:, axis], np.zeros(len(counts), np.int64)
        np.maximum.at(whole[axis], part_of, side)
        greatest = side == whole[axis, part_of]
        alone = greatest & (np.bincount(part_of[greatest], minlength=len(counts))[part_of] == 1)
        np.maximum.at(second, part_of[~alone], side[~alone])
        rest[:, axis] = np.where(alone, second[part_of], whole[axis, part_of])
    return counts * whole[0] * whole[1] + whole[2], rest


def _load_with(count: np.ndarray, rest: np.ndarray, added: np.ndarray) -> np.ndarray:
    height, width = (np.maximum(rest[..., axis], added[..., axis]) for axis in (0, 1))
    return count * height * width + rest[..., 2] + added[..., 2]
