"""A fingerprint of a split's values that does not depend on how they are cut into shards.

It is built from CRC-32s because two of those can be joined without reading the bytes again.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import xxhash

from shardload._store.fields import Batch, Ragged, as_bytes

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # CRC-32 keeps the lowest power of x in the highest bit


@dataclass(frozen=True)
class Digest:
    streams: tuple[tuple[int, int], ...] = ()  # CRC and length of each field's bytes

    @staticmethod
    def of(batch: Batch) -> Digest:
        arrays = []
        for column in batch.values():
            arrays += [column.lengths, column.values] if isinstance(column, Ragged) else [column]
        return Digest(tuple((zlib.crc32(as_bytes(a).data), a.nbytes) for a in arrays))

    def followed_by(self, later: Digest) -> Digest:
        if not self.streams or not later.streams:
            return Digest(self.streams or later.streams)
        return Digest(
            tuple(
                (_shifted(crc, length) ^ later_crc, own_length + length)
                for (crc, own_length), (later_crc, length) in zip(
                    self.streams, later.streams, strict=True
                )
            )
        )

    def hex(self) -> str:
        return xxhash.xxh3_64_hexdigest(",".join(f"{c}:{n}" for c, n in self.streams).encode())


def _shifted(crc: int, length: int) -> int:
    """`crc` times x^(8 * length), modulo the polynomial."""
    power = _ONE >> 8
    while length:
        if length & 1:
            crc = _product(crc, power)
        power, length = _product(power, power), length >> 1
    return crc


def _product(a: int, b: int) -> int:
    result = 0
    while a:
        if a & _ONE:
            result ^= b
        a, b = (a << 1) & 0xFFFFFFFF, (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return result
