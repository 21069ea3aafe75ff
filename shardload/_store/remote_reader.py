"""Rows of a remote split, read through the shard cache."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from shardload._errors import StorageError
from shardload._stopping import pause
from shardload._store.fields import Field
from shardload._store.manifest import Manifest
from shardload._store.maps import Maps
from shardload._store.reader import MAX_MAPS, SplitReader, distinct
from shardload._store.remote import RemoteFolder
from shardload._store.shard_cache import ShardCache

_FETCHERS = 4


class RemoteReader(SplitReader):
    def __init__(self, folder: RemoteFolder, manifest: Manifest, split: str) -> None:
        shards = manifest.splits[split].shards
        self.cache = ShardCache(folder, shards, manifest.schema.fields)
        super().__init__(folder, manifest, split)
        self._slots = self.cache.limit // max((shard.bytes for shard in shards), default=1)
        self._wanted: deque[int] = deque(maxlen=max(1, min(self._slots, MAX_MAPS)))

    @property
    def room(self) -> int:
        return self.cache.limit

    @property
    def wants_notice(self) -> bool:
        return True

    def map_if_few(self) -> None:
        """Nothing is fetched until it is read."""

    def check_files(self) -> None:
        """A cached file may go at any time, and is fetched again."""

    def ask_ahead(self, fields: Sequence[Field], rows: np.ndarray) -> None:
        numbers = distinct(self.homes(rows), len(self.split.shards))
        if self._fits or 2 * len(numbers) <= self._slots:  # or they would evict those in use
            self._want(numbers)

    def chores(self) -> list[Callable[[], None]]:
        self._wanted.clear()
        return [self._fetch_wanted] * _FETCHERS

    @property
    def _fits(self) -> bool:
        return self._bytes <= self.cache.limit

    def _want(self, numbers: Sequence[int]) -> None:
        absent = [number for number in numbers if not self.cache.keep(self.split.shards[number])]
        queued = set(self._wanted.copy())
        self._wanted.extend(number for number in absent if number not in queued)

    def _fetch_wanted(self) -> None:
        while True:
            try:
                number = self._wanted.popleft()
            except IndexError:
                pause(0.02)
                continue
            with suppress(StorageError):  # the read that needs the shard will report it
                self.cache.map(self.split.shards[number])

    def _new_maps(self) -> Maps:
        return Maps(self.split.shards, self.schema.fields, self.cache.map)

    def _mapped_groups(self, homes: np.ndarray) -> Iterator[tuple[Maps, slice | np.ndarray]]:
        numbers, shards = distinct(homes, len(self.split.shards)), self.split.shards
        if self._fits:
            self._want([number for number in reversed(numbers) if number not in self._maps.mapped])
            yield from super()._mapped_groups(homes)
            return
        # One at a time, since a map keeps an evicted file's space; and first those that are here.
        by_home = np.argsort(homes, kind="stable")
        groups = np.split(by_home, np.searchsorted(homes[by_home], numbers[1:]))
        absent = [not self.cache.keep(shards[number]) for number in numbers]
        for _, number, places in sorted(
            zip(absent, numbers, groups, strict=False), key=lambda x: x[0]
        ):
            maps = self._new_maps()
            self._open(maps, [number])
            yield maps, places
