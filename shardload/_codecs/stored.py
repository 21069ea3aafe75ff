"""Stored photos that are not decoded yet, and the errors of a damaged one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardload._base.errors import StorageError
from shardload._store.reader import SplitReader
from shardload._store.shard import REMEDY


class Place(NamedTuple):
    """Where some photos are stored, or one."""

    reader: SplitReader
    rows: Any

    def of(self, numbers: np.ndarray | int) -> Place:
        return Place(self.reader, self.rows[numbers])

    def __str__(self) -> str:
        return f"row {self.rows} of the split {self.reader.name!r} in {self.reader.folder}"


@dataclass(frozen=True)
class Photo:
    """It waits to be decoded straight into the form that a user's step takes."""

    file: np.ndarray
    orientation: int
    place: object

    def decoded(self) -> Any:
        from shardload._codecs import pictures  # tables need no Pillow

        with checked(self.place):
            return pictures.upright(self.file.data, self.orientation)


class PhotoBatch:
    """Many that wait for the step that scales a window of each, which decodes only that."""

    sizes: np.ndarray  # upright
    stacked = False  # whether they would be one tensor, and not a list
    nbytes = 0  # that their files will take on a GPU

    def __len__(self) -> int:
        return len(self.sizes)

    def scaled(self, windows: np.ndarray, outputs: np.ndarray, mode: str, stacked: bool) -> Any:
        """Each one's window at its size in `outputs`, as one tensor or as a list."""
        raise NotImplementedError


def check_orientations(orientations: np.ndarray, place: Place) -> np.ndarray:
    if (wrong := (orientations < 1) | (orientations > 8)).any():
        where = place.of(int(wrong.argmax()))
        raise StorageError(f"A shard is damaged: {where} has no orientation from 1 to 8. {REMEDY}")
    return orientations


@contextmanager
def checked(place: object) -> Iterator[None]:
    from shardload._codecs import pictures

    try:
        yield
    except pictures.BadPicture as fault:
        raise damaged(place, fault) from None


def damaged(place: object, fault: object) -> StorageError:
    return StorageError(f"The photo in {place} {fault}. Run `shardload verify` on it.")


def upright_sizes(
    files: Sequence[np.ndarray], orientations: np.ndarray, place: Place
) -> np.ndarray:
    """Each photo's height and width, from its header."""
    from shardload._codecs import pictures

    sizes = np.empty((len(files), 2), np.int64)
    for number, turn in enumerate(check_orientations(orientations, place).tolist()):
        with checked(place.of(number)):
            sizes[number] = pictures.header(pa.BufferReader(files[number].data)).size(turn)
    return sizes
