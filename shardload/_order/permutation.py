"""Randomness that can be asked for any position, with no state and no list of all positions.

Stored loader states depend on every constant here. A change needs a new `ORDER_VERSION`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xxhash

_SORTED_UP_TO = 4096  # a Feistel network mixes tiny domains poorly
_TABLE_UP_TO = 1 << 17
_DOUBLE_ROUNDS = 3
_CHUNK = 1 << 15  # positions at a time, so that the temporaries stay in cache


def derive(*parts: int | str) -> int:
    """A 64-bit key. Keys from different parts are unrelated."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, parts)).encode())


def hashed(numbers: np.ndarray, key: int) -> np.ndarray:
    """64 random bits for each number: SplitMix64's output at that distance from the key."""
    bits = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def uniform(numbers: np.ndarray, key: int) -> np.ndarray:
    """A float64 in [0, 1) for each number."""
    return (hashed(numbers, key) >> np.uint64(11)) * 2.0**-53


def below(bound: int, key: int, numbers: np.ndarray) -> np.ndarray:
    """An int64 in [0, bound) for each number."""
    return (hashed(numbers, key) % np.uint64(bound)).view(np.int64)


class Permutation:
    """A shuffle of `range(size)`: `Permutation(size, key)(positions)` is what lands there.

    A position is split into low bits and a high part, and each in turn is moved by a hash of the
    other, which can always be undone. The few results beyond `size` go round again.
    """

    def __init__(self, size: int, key: int) -> None:
        self.size = size
        if size <= _SORTED_UP_TO:
            self._listed = np.argsort(hashed(np.arange(size), key), kind="stable")
            return
        self._bits = size.bit_length() // 2
        lows = 1 << self._bits
        self._highs = -(-size // lows)
        self._rounds = [
            (
                _round(self._highs, lows, derive(key, "low", number)),
                _round(lows, self._highs, derive(key, "high", number)),
            )
            for number in range(_DOUBLE_ROUNDS)
        ]

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        if self.size <= _SORTED_UP_TO:
            return self._listed[positions]
        result = np.empty(len(positions), np.int64)
        for start in range(0, len(positions), _CHUNK):
            result[start : start + _CHUNK] = self._scramble(positions[start : start + _CHUNK])
        beyond = np.flatnonzero(result >= self.size)
        while len(beyond):
            result[beyond] = self._scramble(result[beyond])
            beyond = beyond[result[beyond] >= self.size]
        return result

    def elsewhere(self, positions: Any, send: Callable[[np.ndarray], Any]) -> Any:
        """The same results in another library's arrays, which `send` makes, such as a GPU's.

        Nothing is read back, so the host never waits.
        """
        if self.size <= _SORTED_UP_TO:
            return send(self._listed)[positions]
        bits, highs, lows = self._bits, np.arange(self._highs), np.arange(1 << self._bits)
        high, low = positions >> bits, positions & (len(lows) - 1)
        for of_high, of_low in self._rounds:
            low ^= send(of_high(highs))[high]
            high += send(of_low(lows))[low]
            high %= len(highs)
        # Results beyond `size` all have the last high part. Each turn follows them twice as far.
        last = (len(highs) - 1) << bits
        ends = np.where(last + lows < self.size, last + lows, self._scramble(last + lows))
        for _ in range(bits):
            ends = np.where(ends < self.size, ends, ends.take(ends - last, mode="clip"))
        result = (high << bits) | low
        return result + send(ends - last - lows)[low] * (high == len(highs) - 1)

    def _scramble(self, numbers: np.ndarray) -> np.ndarray:
        high, low = numbers >> self._bits, numbers & ((1 << self._bits) - 1)
        unsigned = high.view(np.uint64)
        for of_high, of_low in self._rounds:
            low ^= of_high(high)
            high += of_low(low)
            np.minimum(unsigned, unsigned - self._highs, out=unsigned)  # modulo, without dividing
        return (high << self._bits) | low


def _round(inputs: int, outputs: int, key: int) -> Callable[[np.ndarray], np.ndarray]:
    function = partial(below, outputs, key)
    if inputs > _TABLE_UP_TO:
        return function
    return partial(function(np.arange(inputs)).take, mode="clip")
