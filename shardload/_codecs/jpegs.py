"""A run's photos, decoded by a GPU. Pillow takes those that it cannot."""

from contextlib import closing
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from shardload._base.threads import Pool, out_of_turn
from shardload._codecs.photos import TURNS, Photos
from shardload._codecs.stored import Place
from shardload._device.direct import DirectRows
from shardload._device.files import on_gpu
from shardload._device.kernels import jpeg
from shardload._device.kernels.reframe import reframe
from shardload._device.laps import stage
from shardload._device.transfer import Transfer, unpacked
from shardload._store.copying import Spans
from shardload._store.fields import offsets_of
from shardload._store.reader import SplitReader

#: For each row, whether a GPU has had doubts about a photo in it.
_doubted: WeakKeyDictionary[SplitReader, np.ndarray] = WeakKeyDictionary()


class GpuPhotos(Photos):
    """A run in which the GPU has doubts must be read again: see `Transfer.must_repeat`."""

    def __init__(
        self,
        files: Spans,
        orientations: np.ndarray,
        place: Place,
        to: Transfer,
        direct: DirectRows | None,
    ) -> None:
        super().__init__(files, orientations, place, to)
        self._direct, self.nbytes = direct, int(files.sizes.sum())
        if place.reader in _doubted:
            self._frames[_doubted[place.reader][place.rows], 2:] = 0

    def whole(self) -> torch.Tensor | list[torch.Tensor]:
        windows = np.hstack([np.zeros_like(self.sizes), self.sizes])
        return _shaped(self._decoded(windows, None, False), self.sizes, self.stacked)

    def scaled(
        self, windows: np.ndarray, outputs: np.ndarray, mode: str, stacked: bool
    ) -> torch.Tensor | list[torch.Tensor]:
        with stage("decoding"):
            return _shaped(self._decoded(windows, outputs, mode == "bicubic"), outputs, stacked)

    def _decoded(
        self, windows: np.ndarray, outputs: np.ndarray | None, cubic: bool
    ) -> torch.Tensor:
        """The windows end to end, each scaled to its size in any `outputs`."""
        to, sizes = self._to, windows[:, 2:] if outputs is None else outputs
        ends = offsets_of(3 * sizes[:, 0] * sizes[:, 1])
        flat = torch.empty(int(ends[-1]), dtype=torch.uint8, device=to.device)
        others = np.flatnonzero(self._frames[:, 2] == 0).tolist()
        if len(others) < len(self):
            ours: Any = np.flatnonzero(self._frames[:, 2]) if others else slice(None)
            _pages, addresses = on_gpu(files := self._files[ours], to, self._direct)
            given = np.column_stack([addresses, files.sizes]), self._frames[ours]
            wanted = (
                TURNS[self._orientations[ours]],
                windows[ours],
                flat.data_ptr() + ends[:-1][ours],
            )
            scaled_to = None if outputs is None else outputs[ours]
            found = jpeg.decode(jpeg.Jpegs(*given, *wanted), to.device, scaled_to, cubic)
            doubts = to.allocate((len(files),), np.dtype(np.uint8))
            torch.from_numpy(doubts).copy_(found, non_blocking=True)
            to.checks.append(partial(_note, doubts, self._place.of(ours)))
        if others:
            with out_of_turn(), closing(Pool(min(to.cores, len(others)), "decode")) as pool:
                decoded = pool.map(partial(self._planes, windows), others, 2 * to.cores)
                for number, planes in zip(others, map(to.send, decoded), strict=True):
                    if outputs is not None:
                        whole = windows[[number]] * (0, 0, 1, 1)
                        planes, _ = reframe([planes], whole, outputs[[number]], cubic=cubic)
                    flat[ends[number] : ends[number + 1]] = planes.view(-1)
        return flat

    def _planes(self, windows: np.ndarray, number: int) -> np.ndarray:
        return self._window(number, windows[number].tolist()).transpose(2, 0, 1)[:3].copy()


def _shaped(
    flat: torch.Tensor, sizes: np.ndarray, stacked: bool
) -> torch.Tensor | list[torch.Tensor]:
    if stacked and len(sizes):
        return flat.view(len(sizes), 3, *sizes[0].tolist())
    return unpacked(flat, np.insert(sizes, 0, 3, axis=1))


def _note(doubts: np.ndarray, place: Place) -> bool:
    if len(rows := place.rows[doubts > 0]):
        _doubted.setdefault(place.reader, np.zeros(len(place.reader), bool))[rows] = True
    return bool(len(rows))
