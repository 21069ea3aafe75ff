"""Read every byte of a data set and compare it with the manifest."""

from collections.abc import Iterator

import pyarrow as pa
import xxhash

from shardload._errors import StorageError
from shardload._store.folder import Folder
from shardload._store.manifest import Manifest
from shardload._store.shard import Shard, decode


def faults(folder: Folder, manifest: Manifest) -> Iterator[tuple[Shard, str | None]]:
    """Each shard, and what is wrong with it."""
    for split in manifest.splits.values():
        for shard in split.shards:
            yield shard, _fault(folder, shard, manifest)


def _fault(folder: Folder, shard: Shard, manifest: Manifest) -> str | None:
    try:
        if (size := folder.size(shard.file)) != shard.bytes:
            return f"has {size:,} bytes, and the manifest says {shard.bytes:,}"
        with folder.reading(shard.file) as file:
            whole = file.read()
        if (checksum := xxhash.xxh3_64_hexdigest(whole)) != shard.checksum:
            return f"has checksum {checksum}, and the manifest says {shard.checksum}"
        decode(pa.py_buffer(whole), shard, manifest.schema.fields, shard.file)
    except FileNotFoundError:
        return "is missing"
    except StorageError as error:
        return f"does not fit the manifest ({error})"
    except OSError as error:
        return f"cannot be read ({error})"
    return None
