"""A whole data set on a GPU."""

import threading

import numpy as np
import torch

from shardload._errors import UsageError
from shardload._loading.dataset import Dataset
from shardload._loading.samples import Values
from shardload._loading.transfer import Transfer, side_stream
from shardload._machine import DEVICE_CACHE_SHARE
from shardload._stopping import stop_event
from shardload._text import show_size

_FILL_BYTES = 1 << 25


class DeviceCache:
    """It fills beside the first pass, which reads the shards until then, so nobody waits."""

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        self.dataset, self.device, self.filled = dataset, device, 0
        self._filling = threading.Lock()
        # Allocated, filled and read on the side stream alone, so no other stream needs telling.
        with torch.cuda.stream(side_stream(device)):
            self.columns = [
                torch.empty((len(dataset), *like.shape[1:]), dtype=like.dtype, device=device)
                for like in dataset[:0]
            ]

    @property
    def ready(self) -> bool:
        return self.filled == len(self.dataset)

    def fill(self) -> None:
        """Go on from where the last pass left off."""
        rows = max(1, _FILL_BYTES * len(self.dataset) // max(1, _bytes(self.dataset)))
        while not stop_event().is_set():
            with self._filling:
                if self.ready:
                    return
                start, end = self.filled, min(self.filled + rows, len(self.dataset))
                transfer = Transfer(self.device)
                with transfer.on_side_stream():
                    parts = self.dataset._read(np.arange(start, end), transfer)
                    for column, part in zip(self.columns, parts, strict=True):
                        column[start:end] = torch.as_tensor(part)
                self.filled = end

    def read(self, indices: np.ndarray, transfer: Transfer) -> list[Values]:
        index = transfer.send(indices)
        return [_select(column, index) for column in self.columns]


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
