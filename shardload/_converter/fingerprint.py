"""Whether a source is still what was converted, judged without reading all of it."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from shardload._sources.options import Options
from shardload._sources.protocol import Format, Input

_SAMPLED_FILES = 32
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 16


@dataclass(frozen=True)
class Fingerprint:
    lasting: str  # options, names, sizes, times and samples of content: stored in the manifest
    fleeting: str  # inodes and change times: they catch any write, but differ in a copy
    bytes: int


def fingerprint(
    form: Format, inputs: Sequence[Input], options: Options, shard_size: int
) -> Fingerprint:
    lasting, fleeting, size = xxhash.xxh3_128(), xxhash.xxh3_128(), 0
    given = {name: _plain(value) for name, value in options.given().items()}
    lasting.update(json.dumps([given, shard_size, [i.split for i in inputs]]).encode())
    if inputs[0].arrays is not None:
        from shardload._sources.arrays import content_hash

        lasting.update(content_hash(inputs[0].arrays).encode())
    for number, path in enumerate(form.files(inputs, options)):
        found = os.stat(path)
        size += found.st_size
        # The folder's name is a label in some formats, but a moved source is the same source.
        named = path.name if any(path == i.path for i in inputs) else path.absolute().parts[-2:]
        lasting.update(ascii((named, found.st_size, found.st_mtime_ns)).encode())
        fleeting.update(ascii((found.st_ino, found.st_ctime_ns)).encode())
        if number < _SAMPLED_FILES:
            lasting.update(_samples(path, found.st_size))
    return Fingerprint(lasting.hexdigest(), fleeting.hexdigest(), size)


def _samples(path: Path, size: int) -> bytes:
    with open(path, "rb") as file:
        if size <= _SAMPLES * _SAMPLE_BYTES:
            return file.read()
        starts = [(size - _SAMPLE_BYTES) * i // (_SAMPLES - 1) for i in range(_SAMPLES)]
        parts = []
        for start in starts:
            file.seek(start)
            parts.append(file.read(_SAMPLE_BYTES))
        return b"".join(parts)


def _plain(value: Any) -> list[str]:
    """One spelling for `--shape 46,60` and `shape=(46, 60)`, so that each reuses the other."""
    if isinstance(value, Mapping):
        return [f"{key}={_plain(item)[0]}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        if value and len(value) > 1 and all(isinstance(item, int) for item in value):
            return [",".join(map(str, value))]
        return [str(item) for item in value]
    return [getattr(value, "__name__", None) or str(value).removeprefix("torch.")]
