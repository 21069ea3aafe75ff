"""A stored photo that is not decoded yet, and the errors of a damaged one."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardload._errors import StorageError
from shardload._store.shard import REMEDY


@dataclass(frozen=True)
class Photo:
    """It waits to be decoded straight into the form that a user's step takes."""

    file: np.ndarray
    orientation: int

    def decoded(self) -> Any:
        from shardload._store import pictures  # tables need no Pillow

        with checked([self.orientation]):
            return pictures.upright(self.file.data, self.orientation)


@dataclass(frozen=True)
class Jpeg:
    """An upright, plain one. It waits for the step that scales a window of it."""

    file: np.ndarray
    shape: tuple[int, int, int]  # as its tensor would have

    def window(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        """With the channels last, of which a fourth is padding. No row below it is decoded."""
        from shardload._store import pictures

        with checked([1]):
            pixels = pictures.decode_plain(pictures.top_of(self.file.data, top + height))
        return pixels[top : top + height, left : left + width]


@contextmanager
def checked(orientations: Iterable[int]) -> Iterator[None]:
    from shardload._store import pictures

    if not pictures.TURNS.keys() >= set(orientations):
        raise StorageError(f"A shard is damaged: a photo's orientation is not 1 to 8. {REMEDY}")
    try:
        yield
    except pictures.BadPicture as fault:
        raise StorageError(f"A stored photo {fault}. Run `shardload verify` on it.") from None


def upright_sizes(files: Sequence[np.ndarray], orientations: np.ndarray) -> np.ndarray:
    """Each photo's height and width, from its header."""
    from shardload._store import pictures

    sizes = np.empty((len(files), 2), np.int64)
    for size, file, turn in zip(sizes, files, orientations.tolist(), strict=True):
        with checked([turn]):
            size[:] = pictures.header(pa.BufferReader(file.data)).size(turn)
    return sizes
