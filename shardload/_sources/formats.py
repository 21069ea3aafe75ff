"""Which format a source has."""

from collections.abc import Sequence
from importlib import import_module
from typing import cast

from shardload._errors import UsageError
from shardload._sources.options import Options
from shardload._sources.protocol import Format, Input

#: Modules of this package, asked in this order. Text tables come last, having no signature.
_FORMATS = (
    "arrays",
    "parquet",
    "cifar",
    "coco",
    "image_folder",
    "delimited",
)


def format_of(inputs: Sequence[Input], options: Options) -> Format:
    found = _recognise(inputs[0], options)
    for other in inputs[1:]:
        if (kind := _recognise(other, options)) is not found:
            raise UsageError(
                f"{inputs[0].path} is {found.NAME}, but {other.path} is {kind.NAME}."
                " Convert them one at a time."
            )
    for name in options.given():
        if name not in found.OPTIONS:
            flag = "--" + name.replace("_", "-")
            raise UsageError(f"{flag} does not apply to {inputs[0].path}, which is {found.NAME}.")
    return found


def _recognise(source: Input, options: Options) -> Format:
    for name in _FORMATS:
        candidate = cast(Format, import_module(f"shardload._sources.{name}"))
        if candidate.recognises(source, options):
            return candidate
    raise UsageError(
        f"{source.path} holds no data set that shardload knows. Expected a table (CSV, Parquet),"
        " arrays (npy, npz, Zarr), CIFAR, COCO, or a folder of images for each class."
    )
