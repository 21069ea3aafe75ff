"""A whole data set on a GPU."""

from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shardload._errors import UsageError
from shardload._loading.dataset import Dataset
from shardload._loading.dense import read_dense
from shardload._loading.runs import Runs, ScheduledRuns
from shardload._loading.samples import Values
from shardload._loading.transfer import Transfer, keep_for_current_stream, side_stream
from shardload._machine import DEVICE_CACHE_SHARE
from shardload._order.permutation import Permutation
from shardload._stopping import pause
from shardload._text import show_size

_FILL_BYTES = 1 << 25
_HEAD_START = 0.02  # seconds, for the first batch
_SHUFFLING_BYTES = 48  # for each row, while its place is worked out


class DeviceCache:
    """It fills beside the first pass, which reads the shards until then, so nobody waits."""

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        self.dataset, self.device = dataset, device
        rows = max(1, _FILL_BYTES * len(dataset) // max(1, _bytes(dataset)))
        self._unclaimed = deque(
            range(i, min(i + rows, len(dataset))) for i in range(0, len(dataset), rows)
        )
        self._unfilled = set(self._unclaimed)
        # Other threads fill it, and they could not write to a tensor made in inference mode.
        with torch.cuda.stream(side_stream(device)), torch.inference_mode(False):
            self.columns = [
                torch.empty((len(dataset), *like.shape[1:]), dtype=like.dtype, device=device)
                for like in dataset[:0]
            ]

    @property
    def ready(self) -> bool:
        return not self._unfilled

    @property
    def pieces_left(self) -> int:
        return len(self._unfilled)

    def fill(self) -> None:
        """Any number of threads may help, and a later pass goes on where these were stopped."""
        pause(_HEAD_START)
        while True:
            try:
                rows = self._unclaimed.popleft()
            except IndexError:
                return
            try:
                self._fill(rows)
                self._unfilled.discard(rows)
            finally:
                if rows in self._unfilled:
                    self._unclaimed.append(rows)
            pause()

    def read(self, indices: np.ndarray | torch.Tensor, transfer: Transfer) -> list[Values]:
        keep_for_current_stream(self.columns)
        index = indices if isinstance(indices, torch.Tensor) else transfer.send(indices)
        return [_select(column, index) for column in self.columns]

    def _fill(self, rows: range) -> None:
        transfer = Transfer(self.device)
        with transfer.on_side_stream():
            parts = read_dense(self.dataset, np.arange(rows.start, rows.stop), transfer)
            for column, part in zip(self.columns, parts, strict=True):
                column[rows.start : rows.stop] = torch.as_tensor(part)


def make_caches(
    datasets: list[Dataset], device: torch.device, mode: str
) -> list[DeviceCache] | None:
    """A cache for each data set, if `cache=mode` asks for that."""
    if mode == "none" or device.type != "cuda":
        return None
    if not all(dataset._samples.plain for dataset in datasets):
        if mode == "auto":
            return None
        raise UsageError(
            'cache="device" needs samples of one shape, and these have photos, text or lists.'
            ' Use cache="auto", or convert with --resize.'
        )
    size, memory = sum(map(_bytes, datasets)), torch.cuda.get_device_properties(device).total_memory
    if mode == "auto" and size > DEVICE_CACHE_SHARE * memory:
        return None
    try:
        return [DeviceCache(dataset, device) for dataset in datasets]
    except torch.OutOfMemoryError:
        if mode == "auto":
            return None
        raise UsageError(
            f'cache="device" needs {show_size(size)} on {device}, and that much is not free.'
            ' Use cache="none".'
        ) from None


def shuffled_on(device: torch.device, runs: Runs, room: float) -> Runs:
    """With a full shuffle worked out on the GPU: on the host it takes longer than all the reading.

    The indices are then tensors, which only a full cache can read.
    """
    if not isinstance(runs, ScheduledRuns) or runs.schedule.costs:
        return runs
    order = runs.schedule.order
    if not isinstance(order, Permutation) or order.size * _SHUFFLING_BYTES > room:
        return runs
    send, made_on = Transfer(device).send, [torch.cuda.current_stream(device)]
    listed = order.elsewhere(torch.arange(order.size, device=device), send)
    ranks = runs.schedule.division.ranks

    def look_up(positions: np.ndarray) -> Any:
        keep_for_current_stream(listed, made_on)
        first, last = int(positions[0]), int(positions[-1])
        if last - first == ranks * (len(positions) - 1):  # always, but for a last step's repeats
            return listed[first : last + 1 : ranks]
        return listed.index_select(0, send(positions))

    # A plan's indices would have to be kept safe for each stream that later runs are made on.
    return ScheduledRuns(replace(runs.schedule, order=look_up), planned=0)


def _bytes(dataset: Dataset) -> int:
    return len(dataset) * dataset._view.reader.row_bytes(dataset._samples.fields)


def _select(column: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """In the widest words that divide a row: quicker for bytes, and it works for every dtype."""
    rows = column.view(len(column), -1).view(torch.uint8)
    word = next(
        t
        for t in (torch.int64, torch.int32, torch.int16, torch.uint8)
        if rows.shape[1] % t.itemsize == 0
    )
    picked = rows.view(word).index_select(0, index)
    return picked.view(column.dtype).view(len(index), *column.shape[1:])
