"""`manifest.json`: what a data set holds. Reading one proves every value that is used later."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import xxhash

from shardload._base.errors import StorageError, UsageError
from shardload._base.text import listing, show_size
from shardload._store.codes import DIVIDED, may_have_codes
from shardload._store.digest import Digest
from shardload._store.fields import TYPES, Field
from shardload._store.shard import REMEDY, Shard
from shardload._store.statistics import Stats

NAME = "manifest.json"
VERSION = 3
MAX_BYTES = 1_000_000_000
SHAPE_OF = "{}.shape"  # the field with the shapes of a `shaped` one
_STATS = [field.name for field in dataclasses.fields(Stats)]

_DAMAGE = ValueError, OverflowError, RecursionError, msgspec.ValidationError


@dataclass(frozen=True)
class Schema:
    """What a source says of its samples."""

    kind: str  # "table", "arrays", "images" or "detection"
    fields: list[Field]
    default: list[str]  # the fields of a sample, unless others are selected
    columns: list[str] = dataclasses.field(default_factory=list)  # a table's, in source order
    details: dict[str, Any] = dataclasses.field(default_factory=dict)  # JSON, by kind

    @property
    def masks(self) -> list[str]:
        """The fields that hold a number for each pixel of the picture, as runs."""
        return self.details.get("masks", [])

    @property
    def shaped(self) -> list[str]:
        """The fields of arrays that vary in any dimension, each of which is stored flat."""
        return self.details.get("shaped", [])

    def field(self, name: str) -> Field:
        for field in self.fields:
            if field.name == name:
                return field
        names = listing((field.name for field in self.fields), 30)
        raise UsageError(f"The data set has no field {name!r}; it has {names}.")


@dataclass(frozen=True)
class Extent:
    """What a split was before an append: its first shards, and their digest."""

    shards: int
    digest: str
    #: Whether `random_split` deals the later rows apart from these. Format version 2 did not.
    ends_block: bool = False


@dataclass(frozen=True)
class Origin:
    """A source whose rows are in, so that appending it again adds nothing."""

    name: str  # empty if it was no file or folder
    key: str  # of its content
    splits: list[str]
    bytes: int = 0  # of all its files; in a release's, of the largest
    max_rows: int = 0  # 0 if it was read to its end
    #: "converted", "appended", or "inherited" from the data set whose view was stored. A release
    #: wrote neither this nor any of the following.
    role: str = ""
    paths: list[str] = dataclasses.field(default_factory=list)  # hashes of where it lay
    partition: str = ""  # a hash of the values that its folders gave
    options: str = ""  # a hash of those that it was read with
    #: By split, where the rows begin and end of the call that added it.
    rows: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    #: Of a call's first source in a split, short hashes of the rows with which its files begin.
    head: list[int] = dataclasses.field(default_factory=list)
    #: The second release expects these two, which showed it that a source had grown.
    file: str = ""
    file_key: str = ""


@dataclass(frozen=True)
class Split:
    shards: list[Shard]
    digest: str
    stats: dict[str, Stats]
    crcs: Digest | None = None  # behind `digest`, so that an append need not read old rows
    earlier: list[Extent] = dataclasses.field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)

    @property
    def saved(self) -> int:
        """Bytes, by codes."""
        return sum(shard.saved for shard in self.shards)


@dataclass(frozen=True)
class Manifest:
    schema: Schema
    splits: dict[str, Split]
    fingerprint: str  # of the source and the options; an append leaves it as it is
    notes: list[str]  # how the source was read
    warnings: list[str]
    sources: list[Origin] = dataclasses.field(default_factory=list)
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)  # those that the command gave
    #: Hashes by which a later conversion knows an unchanged source without reading it.
    memo: dict[str, str] = dataclasses.field(default_factory=dict)
    compact: bool = True  # whether new rows may be stored as codes

    @property
    def has_codes(self) -> bool:
        return any(shard.codes for split in self.splits.values() for shard in split.shards)

    def as_it_was(self, name: str, extent: Extent) -> Manifest:
        """With only this split, as it was before an append. Its statistics are not kept."""
        split = self.splits[name]
        earlier = split.earlier[: split.earlier.index(extent)]
        old = Split(split.shards[: extent.shards], extent.digest, {}, None, earlier)
        return dataclasses.replace(self, splits={name: old})

    def files(self) -> set[str]:
        return {shard.file for split in self.splits.values() for shard in split.shards}

    def choose_split(self, name: str | None, place: object) -> str:
        if name is None and len(self.splits) == 1:
            return next(iter(self.splits))
        name = "train" if name is None else name
        if name not in self.splits:
            raise UsageError(
                f"{place} has no split {name!r}; choose one of {listing(self.splits)} with"
                " split= or --split."
            )
        return name

    def to_bytes(self) -> bytes:
        document = {
            "format": "shardload",
            # The oldest that can say it. A reader of version 1 would give masks' runs as values.
            "version": 3 if self.has_codes or self.schema.shaped else 2 if self.schema.masks else 1,
            **schema_to_json(self.schema),
            "fingerprint": self.fingerprint,
            "notes": self.notes,
            "warnings": self.warnings,
            **({"sources": [vars(origin) for origin in self.sources]} if self.sources else {}),
            **({"flags": self.flags} if self.flags else {}),
            **({"memo": self.memo} if self.memo else {}),
            **({} if self.compact else {"compact": False}),
            "splits": {name: _split_to_json(split) for name, split in self.splits.items()},
        }
        # Through JSON first, which turns keys that are numbers into text.
        document["checksum"] = _checksum(json.loads(json.dumps(document)))
        lines = [f'"{key}": {json.dumps(document[key], allow_nan=False)}' for key in document]
        text = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
        if len(text) > MAX_BYTES:
            raise UsageError(
                f"The manifest would take {show_size(len(text))}, over the limit of"
                f" {show_size(MAX_BYTES)}. Make fewer shards with a larger --shard-size."
            )
        return text


@dataclass
class _Head:
    format: str = ""
    version: int = 0


@dataclass
class _StoredStats:
    """JSON has no NaN or infinity, so those are words."""

    count: list[int]
    missing: list[int]
    mean: list[float | str]
    squares: list[float | str]
    min: list[float | str]
    max: list[float | str]


@dataclass
class _StoredSplit:
    rows: int
    digest: str
    shards: list[Shard]
    stats: dict[str, _StoredStats]
    crcs: list[int] = dataclasses.field(default_factory=list)
    earlier: list[Extent] = dataclasses.field(default_factory=list)


@dataclass
class _Stored:
    """A manifest as its file has it, apart from the schema."""

    version: int
    fingerprint: str
    notes: list[str]
    warnings: list[str]
    splits: dict[str, _StoredSplit]
    sources: list[Origin] = dataclasses.field(default_factory=list)
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    memo: dict[str, str] = dataclasses.field(default_factory=dict)
    compact: bool = True


def parse(text: bytes, place: str) -> Manifest:
    try:
        head = msgspec.convert(document := json.loads(text), _Head)
        if head.format != "shardload":
            raise StorageError(f"{place} was not written by shardload.")
        if head.version > VERSION:
            raise StorageError(
                f"{place} has format version {head.version}, and this shardload reads up"
                f" to {VERSION}. Upgrade shardload."
            )
        manifest = _manifest(document)
        stated = document.pop("checksum", None)
        if stated is not None and stated != _checksum(document):
            raise StorageError(
                f"{place} has been changed since it was written: its checksum does not fit."
                f' {REMEDY} If you edited it on purpose, delete its key "checksum".'
            )
        return manifest
    except _DAMAGE as error:
        raise StorageError(f"{place} is damaged: {error}. {REMEDY}") from None


def has_checksum(text: bytes) -> bool:
    """For one that parses. The first release wrote none."""
    return "checksum" in json.loads(text)


def _checksum(document: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(document, sort_keys=True).encode())


def describe(schema: Schema, splits: list[str]) -> str:
    """What an export carries, so that converting it gives the same fields again."""
    return json.dumps({**schema_to_json(schema), "splits": splits})


def parse_description(text: Any, place: object) -> tuple[Schema, list[str]]:
    try:
        schema = schema_from_json(document := json.loads(text))
        splits = msgspec.convert(document.get("splits"), list[str])
        _require(bool(splits), "it has no split")
        return schema, splits
    except (*_DAMAGE, TypeError) as error:
        raise UsageError(f"{place} has damaged metadata: {error}. Export it again.") from None


def schema_from_json(document: Any) -> Schema:
    schema = msgspec.convert(document, Schema)
    names = {field.name for field in schema.fields}
    _require(len(names) == len(schema.fields) > 0, "field names are missing or repeat")
    for field in schema.fields:
        _check_field(field)
    _require(bool(schema.default), "no field is in the default sample")
    _require(set(schema.default) <= names, "a default field does not exist")
    runs = {f.name for f in schema.fields if (f.kind, f.type, f.shape) == ("list", "int32", (2,))}
    _require({*msgspec.convert(schema.masks, list[str])} <= runs, "a field of masks holds no runs")
    flat = {f.name for f in schema.fields if f.kind == "list" and not f.shape}
    shapes = {f.name for f in schema.fields if f.dense and (f.type, len(f.shape)) == ("int64", 1)}
    for name in msgspec.convert(schema.shaped, list[str]):
        _require(name in flat and SHAPE_OF.format(name) in shapes, f"field {name!r} has no shapes")
    return schema


def _manifest(document: dict[str, Any]) -> Manifest:
    schema, stored = schema_from_json(document), msgspec.convert(document, _Stored)
    splits = {name: _split(split, schema) for name, split in stored.splits.items()}
    _require(bool(splits), "it has no split")
    for source in stored.sources:
        _require(0 <= source.bytes < 1 << 62, f"source {source.name!r} has an impossible size")
    said = stored.notes, stored.warnings, stored.sources, stored.flags, stored.memo
    return Manifest(schema, splits, stored.fingerprint, *said, compact=stored.compact)


def _check_field(field: Field) -> None:
    about = f"field {field.name!r}"
    field.name.encode()  # Arrow takes no lone surrogates
    _require(field.type in TYPES, f"{about} has the unknown type {field.type!r}")
    _require(
        len(field.shape) <= 30
        and min(field.shape, default=1) > 0
        and math.prod(field.shape) < 1 << 31
        and (field.kind != "pixels" or len(field.shape) == 3)
        and (field.bytes_type is None or (field.type, field.shape) == ("uint8", ())),
        f"{about} has the impossible shape {field.shape}",
    )
    _require(
        field.columns is None or len(field.columns) == math.prod(field.shape),
        f"{about} does not name one column per element",
    )


def _split(stored: _StoredSplit, schema: Schema) -> Split:
    shards = stored.shards
    row_bytes = sum(field.item_bytes if field.dense else 8 for field in schema.fields)
    for shard in shards:
        _check_shard(shard)
        least = _coded_row_bytes(shard, schema) if shard.codes or shard.saved else row_bytes
        _require(shard.rows * least <= shard.bytes, f"{shard.file} is too small for its rows")
    _require(len({shard.file for shard in shards}) == len(shards), "a shard is listed twice")
    stats = {name: _stats(each, schema.field(name)) for name, each in stored.stats.items()}
    _require(
        all(0 <= each.shards < len(shards) and each.digest.isalnum() for each in stored.earlier),
        "a split was no smaller before an append",
    )
    split = Split(shards, stored.digest, stats, _crcs(stored), stored.earlier)
    _require(split.rows == stored.rows, "a split's shards do not add up to its rows")
    _require(split.bytes < 1 << 62 and split.digest.isalnum(), "a split's size or digest is wrong")
    return split


def _coded_row_bytes(shard: Shard, schema: Schema) -> int:
    """Once its codings are proven."""
    fields = {field.name: field for field in schema.fields if may_have_codes(field)}
    for each in shard.codes:
        field = fields.pop(each.field, None)
        _require(
            field is not None
            and each.width in (1, 2)
            and each.width < field.dtype.itemsize
            and 0 < each.size <= 256**each.width
            and each.series.isascii()
            and (each.series not in DIVIDED.keys() - {"n/1"} or field.dtype.kind == "f")
            and (each.width == 2 or not each.series.startswith("half/")),
            f"{shard.file} has impossible codes for {each.field!r}",
        )
    _require(0 <= shard.saved <= 8 * shard.bytes, f"{shard.file} cannot have saved so much")
    return sum(shard.item_bytes(field) if field.dense else 8 for field in schema.fields)


def _crcs(stored: _StoredSplit) -> Digest | None:
    """None unless they give the digest. An append then works them out from the shards."""
    crcs = Digest(tuple(zip(stored.crcs[::2], stored.crcs[1::2], strict=False)))
    return crcs if crcs.hex() == stored.digest and min(stored.crcs, default=0) >= 0 else None


def _check_shard(shard: Shard) -> None:
    _require(
        bool(re.fullmatch(r"[\w-]{1,200}\.arrow", shard.file, re.ASCII)),
        f"shard {shard.file!r} is not a plain file name inside the folder",
    )
    _require(shard.rows > 0, f"{shard.file} has no rows")
    _require(
        all(re.fullmatch(r"[0-9a-f]{16}", text) for text in (shard.id, shard.checksum)),
        f"the id or checksum of {shard.file} is not 16 hexadecimal digits",
    )


def _stats(stored: _StoredStats, field: Field) -> Stats:
    parts = {
        name: np.array(values, np.int64 if name in ("count", "missing") else np.float64)
        for name, values in vars(stored).items()
    }
    return Stats(**parts).reshaped(Stats.shape_for(field))


def schema_to_json(schema: Schema) -> dict[str, Any]:
    fields = [{k: v for k, v in vars(field).items() if v is not None} for field in schema.fields]
    return {**vars(schema), "fields": fields}


def _shard_to_json(shard: Shard) -> dict[str, Any]:
    if shard.codes:
        return {**vars(shard), "codes": [vars(coding) for coding in shard.codes]}
    return {key: value for key, value in vars(shard).items() if key not in ("codes", "saved")}


def _split_to_json(split: Split) -> dict[str, Any]:
    def numbers(array: np.ndarray) -> list[float | str]:  # JSON has no NaN or infinity
        return [x if math.isfinite(x) else str(x) for x in np.ravel(array).tolist()]

    return {
        "rows": split.rows,
        "digest": split.digest,
        **({"crcs": [n for pair in split.crcs.streams for n in pair]} if split.crcs else {}),
        **({"earlier": [vars(extent) for extent in split.earlier]} if split.earlier else {}),
        "shards": [_shard_to_json(shard) for shard in split.shards],
        "stats": {
            field: {name: numbers(getattr(stats, name)) for name in _STATS}
            for field, stats in split.stats.items()
        },
    }


def _require(condition: bool, finding: str) -> None:
    if not condition:
        raise ValueError(finding)


def exported_by_columns(schema: Schema) -> bool:
    """A plain table is exported by its source's columns, and anything else by its fields."""
    return schema.kind == "table" and "image_column" not in schema.details


def exported_names(schema: Schema) -> list[str]:
    if not exported_by_columns(schema):
        return [field.name for field in schema.fields]
    return [*schema.columns, *(field.name for field in schema.fields if not field.columns)]
