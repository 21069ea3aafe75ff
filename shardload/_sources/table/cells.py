"""Cells as spans of one buffer, handed to Arrow without a copy.

Arrays cross between NumPy and Arrow as buffers here, because `pa.array`, `pa.scalar` and
`to_numpy` import pandas where it is installed, which costs a training rank over 30 MB.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardload._store.fields import Ragged, offsets_of


@dataclass(frozen=True)
class Cells:
    """Cell i is `data[starts[i]:ends[i]]`, in UTF-8. The int32 spans ascend."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @staticmethod
    def of(texts: Sequence[str]) -> Cells:
        encoded = [text.encode(errors="replace") for text in texts]
        offsets = offsets_of([len(text) for text in encoded]).astype(np.int32)
        return Cells(np.frombuffer(b"".join(encoded) + b"\n", np.uint8), offsets[:-1], offsets[1:])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, some: Any) -> Cells:
        return Cells(self.data, self.starts[some], self.ends[some])

    def text(self, number: int) -> str:
        return self.data[self.starts[number] : self.ends[number]].tobytes().decode(errors="replace")

    def texts(self) -> list[str]:
        return self.packed().to_pylist()

    def spaced(self, wanted: np.ndarray | None = None) -> pa.Array:
        """Strings in which cell i is item 2i. The gaps, and cells not `wanted`, are nulls."""
        offsets = np.empty(2 * len(self) + 1, np.int32)
        offsets[:-1:2], offsets[1::2] = self.starts, self.ends
        offsets[-1] = self.ends[-1] if len(self) else 0
        if wanted is None or wanted.all():
            valid, count = np.full(len(self) // 4 + 1, 0b01010101, np.uint8), len(self)
        else:
            valid = np.packbits(wanted.astype("<u2").view(np.uint8), bitorder="little")
            count = int(np.count_nonzero(wanted))
        buffers = [pa.py_buffer(buffer) for buffer in (valid, offsets, self.data)]
        return pa.Array.from_buffers(pa.string(), 2 * len(self), buffers, 2 * len(self) - count)

    def packed(self) -> pa.Array:
        return pc.drop_null(self.spaced())

    def ragged(self) -> Ragged:
        _, offsets, data = self.packed().buffers()
        bounds = np.frombuffer(offsets, np.int32, len(self) + 1).astype(np.int64)
        return Ragged(np.frombuffer(data or b"", np.uint8, bounds[-1]), bounds)

    def cast(
        self, kind: pa.DataType, dtype: Any, wanted: np.ndarray | None = None
    ) -> np.ndarray | None:
        """None unless Arrow can parse every wanted cell. The others' values are arbitrary."""
        try:
            return values_of(self.spaced(wanted).cast(kind), dtype)[::2]
        except pa.ArrowInvalid:
            return None

    def distinct(self) -> tuple[pa.Array, np.ndarray]:
        """The different strings, and each cell's place among them."""
        encoded = pc.dictionary_encode(self.spaced())
        return encoded.dictionary, values_of(encoded.indices, np.int32)[::2]

    def coded(self, known: pa.Array, wanted: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """`known` followed by the new strings, and each wanted cell's place among them."""
        if not wanted.any():
            return known, np.zeros(len(self), np.int32)
        encoded = pc.dictionary_encode(pa.chunked_array([known, self.spaced(wanted)])).chunks[-1]
        return encoded.dictionary, values_of(encoded.indices, np.int32)[::2]

    def matching(self, pattern: str) -> np.ndarray:
        return matching(self.spaced(), pattern)[::2]


def values_of(array: pa.Array, dtype: Any) -> np.ndarray:
    """A view of a flat array's values; those under nulls are arbitrary."""
    return np.frombuffer(array.buffers()[1] or b"", dtype, array.offset + len(array))[
        array.offset :
    ]


def flags_of(array: pa.Array) -> np.ndarray:
    return values_of(array.cast(pa.uint8()), bool)


def matching(strings: pa.Array, pattern: str) -> np.ndarray:
    return flags_of(pc.match_substring_regex(strings, pattern))
