"""Decoding a window of each of many JPEGs, in a few launches. Its twin is Pillow."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from shardload._device import gpus
from shardload._device.kernels import reframe
from shardload._device.kernels.compiling import kernel
from shardload._device.streams import in_own_pool
from shardload._device.transfer import on_device_of

MAX_FILE_BYTES = 1 << 26
_THREADS, _CHUNK_BYTES, _LINK_BYTES, _PICTURE_BYTES = 128, 1 << 16, 36, 388  # as in jpeg.cu
#: For one launch; and the same as a share of the GPU's memory. The slowest picture sets its time.
_SCRATCH_BYTES, _SCRATCH_SHARE = 380_000_000, 1 / 40
_FACTORS = np.isin(np.arange(16), (1, 2, 4))
_MAX_BLOCKS = 10  # in a unit
_KERNELS = "entropy", "inverse", "colour"
#: To each component's blocks down a unit, and to those across, in a `sampling`.
_SHIFTS = np.array([[0, 8, 16], [4, 12, 20]])[..., None]


class Jpegs(NamedTuple):
    """With a row for each."""

    files: np.ndarray  # the address on the GPU, and the size
    frames: np.ndarray  # starting with the height, width and sampling in its header
    turns: np.ndarray  # whether it is swapped, and then upside down and mirrored, to be upright
    windows: np.ndarray  # top, left, height and width, inside the upright picture
    pixels: np.ndarray  # the address of the result's three planes


def sampling_of(factors: np.ndarray) -> np.ndarray:
    """From the header's byte for each of three components. 0 if the kernels do not take it."""
    across, down = np.divmod(factors := factors.T.astype(np.int64), 16)
    taken = (_FACTORS[across] & _FACTORS[down]).all(axis=0)
    taken &= (across * down).sum(axis=0) <= _MAX_BLOCKS
    return (factors[0] | factors[1] << 8 | factors[2] << 16) * taken


def decode(
    jpegs: Jpegs, device: torch.device, outputs: np.ndarray | None = None, cubic: bool = False
) -> torch.Tensor:
    """On the current stream. With `outputs`, each window is scaled to its height and width.

    The result says which files are in doubt, and so have wrong pixels.
    """
    doubts = torch.zeros(len(jpegs.files), dtype=torch.uint8, device=device)
    with in_own_pool(device):
        _queue(jpegs, outputs, cubic, doubts)
    return doubts


def _queue(jpegs: Jpegs, outputs: np.ndarray | None, cubic: bool, doubts: torch.Tensor) -> None:
    (jobs, needs), device = planned(jpegs), doubts.device
    count, sides, blocks = len(jobs), jpegs.windows[:, 2:], needs[:, 2].copy()
    room = 128 * blocks
    if outputs is not None:  # the window's pixels take the coefficients' place
        room = np.maximum(room, 3 * sides[:, 0] * sides[:, 1] + 127 & -128)
    needs[:, 2] = room + 64 * blocks
    ends = np.cumsum(np.vstack([needs[:1] * 0, needs]), axis=0)
    most = int(min(_SCRATCH_BYTES, gpus.memory_of(device) * _SCRATCH_SHARE))
    bounds = _launches(ends[:, 2], most)
    totals = np.diff(ends[bounds], axis=0).tolist()
    firsts = ends[:-1] - np.repeat(ends[bounds[:-1]], np.diff(bounds), axis=0)

    # Each launch's scratch starts with its count of tickets, its links and its pictures.
    most_chunks, _, most_bytes = map(max, zip(*totals, strict=True))
    pictures = 4 + _LINK_BYTES * most_chunks
    start_of_rooms = pictures + _PICTURE_BYTES * count + 127 & -128
    size = start_of_rooms + most_bytes
    # One block of the full size at once, or torch would also keep those that led up to it.
    scratch = rounded_up(max(size, most) if 8 * size > most else size, device).view(torch.int64)
    base = scratch.data_ptr()
    jobs[:, -5:-3], jobs[:, -3] = firsts[:, :2], base + start_of_rooms + firsts[:, 2]
    jobs[:, -2], jobs[:, -1] = jobs[:, -3] + room, jpegs.pixels if outputs is None else jobs[:, -3]
    scalings = jobs[:0]
    if outputs is not None:
        given = np.column_stack([jobs[:, -1], np.full(count, 3), sides])
        whole = jpegs.windows * (0, 0, 1, 1)
        scalings = reframe.jobs_of(given, whole, jpegs.pixels, outputs, False)
    sent = on_device_of(doubts, np.concatenate([jobs.ravel(), scalings.ravel()]))

    entropy, inverse, colour = (kernel(f"jpeg.{name}", device) for name in _KERNELS)
    for (start, stop), (chunks, tiles, size) in zip(pairwise(bounds), totals, strict=True):
        some = sent.data_ptr() + start * jobs.strides[0], stop - start
        found = base + pictures, doubts.data_ptr() + start
        scratch[: (start_of_rooms + size) // 8].zero_()
        entropy.launch(chunks, _THREADS, *some, base, base + 4, *found)
        inverse.launch(tiles, _THREADS, *some, *found)
        colour.launch(tiles, _THREADS, *some, found[0])
        if outputs is not None:
            own = sent.data_ptr() + jobs.nbytes + start * scalings.strides[0]
            reframe.launch(own, outputs[start:stop], cubic, 0, device)


def _launches(ends: np.ndarray, most: int) -> list[int]:
    """Where each starts and ends, from the running total of scratch. They are about equal."""
    count = 1 + int(ends[-1] // most)
    return sorted({*ends.searchsorted(ends[-1] * np.arange(count + 1) // count).tolist()})


def planned(jpegs: Jpegs) -> tuple[np.ndarray, np.ndarray]:
    """Each `Job` but for its places; and the chunks, tiles and blocks that it needs."""
    # With a row for each quantity, since NumPy is slow along short rows.
    sides, sampling, turns = jpegs.frames.T[:2], jpegs.frames[:, 2], jpegs.turns.T
    corners, extents = jpegs.windows.T[:2].copy(), jpegs.windows.T[2:].copy()
    if turns.any():
        upright = np.where(turns[0], sides[::-1], sides)
        corners = np.where(turns[1:], upright - corners - extents, corners)
        corners, extents = (np.where(turns[0], each[::-1], each) for each in (corners, extents))
    factors = sampling >> _SHIFTS & 15
    unit = 8 * factors.max(axis=1)
    margin = unit > 8  # a halved component is blended with the next sample
    first = np.maximum(corners - margin, 0) // unit
    units = (np.minimum(corners + extents + margin, sides) - 1) // unit + 1 - first
    blocks = units[0] * units[1] * (factors[0] * factors[1]).sum(axis=0)
    places = np.zeros((5, len(blocks)), np.int64)
    jobs = np.vstack(
        [jpegs.files.T, sides, sampling, corners, extents, first, units, turns, places]
    )
    needs = [-(-jpegs.files[:, 1] // _CHUNK_BYTES), -(-blocks // _THREADS), blocks]
    return jobs.T.copy(), np.array(needs).T


def rounded_up(size: int, device: torch.device) -> torch.Tensor:
    """At least this many bytes. torch would keep a block for each size that sets a record."""
    step = 1 << max(size.bit_length() - 3, 3)
    return torch.empty(-(-size // step) * step, dtype=torch.uint8, device=device)
