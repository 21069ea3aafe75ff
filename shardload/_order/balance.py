"""Deal a step's samples into parts of given counts, keeping the heaviest part light.

A sample's cost is (height, width, extra). A part is padded to its greatest height and width, so it
costs count x height x width plus its extras. Costs are integers, so every rank gets one answer.
"""

import numpy as np

_MAX_SWAP_PAIRS = 1 << 18  # beyond this, parts are so large that dealing by size evens them out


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
