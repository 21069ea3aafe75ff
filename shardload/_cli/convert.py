from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardload._cli import summary, terminal

if TYPE_CHECKING:
    from shardload._converter.convert import Converted

EXAMPLES = terminal.examples(
    "convert ds.csv",
    "convert train=a.csv test=b.csv --target price -o houses.shards",
    "convert cifar-10-python.tar.gz",
    "convert coco/",
)


def _option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(*flag.split(), metavar=metavar, help=text, show_default=False)


def command(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE",
            help="Files, folders or globs; SPLIT=SOURCE names a split. The content tells the kind.",
        ),
    ],
    out: Annotated[
        str | None, _option("-o --out", "OUT", "Folder or URL. Default: ds.shards beside ds.csv.")
    ] = None,
    shard_size: Annotated[
        str | None, _option("--shard-size", "SIZE", "Largest shard. Default: 32MB.")
    ] = None,
    force: Annotated[bool, _option("--force", None, "Convert even if nothing changed.")] = False,
    ray: Annotated[
        str | None,
        _option("--ray", "[ADDRESS]", "Run on a Ray cluster that shares these files' paths."),
    ] = None,
    target: Annotated[
        list[str] | None,
        _option(
            "--target",
            "NAME|INDEX",
            "Tables: the column to predict; repeatable. Default: the one named label, target,"
            " class or y, else the last.",
        ),
    ] = None,
    no_target: Annotated[bool, _option("--no-target", None, "Tables: there is no target.")] = False,
    drop: Annotated[
        list[str] | None,
        _option("--drop", "NAME|INDEX", "Leave a column or array out; repeatable."),
    ] = None,
    type: Annotated[
        list[str] | None,
        _option(
            "--type",
            "NAME=TYPE",
            "Tables: number, category, text, date, bool, index or a NumPy type; repeatable.",
        ),
    ] = None,
    dtype: Annotated[
        str | None, _option("--dtype", "TYPE", "Tables: the type of x. Default: float32.")
    ] = None,
    shape: Annotated[
        str | None, _option("--shape", "A,B", "Tables: reshape each row of x, as in 46,60.")
    ] = None,
    like: Annotated[
        str | None,
        _option("--like", "SHARDS", "Tables: reuse another data set's columns, types and codes."),
    ] = None,
    drop_unlabelled: Annotated[
        bool, _option("--drop-unlabelled", None, "Tables: leave out rows without a target.")
    ] = False,
    missing: Annotated[
        list[str] | None,
        _option("--missing", "TEXT", "Tables: what marks a missing value; repeatable."),
    ] = None,
    decimal: Annotated[str | None, _option("--decimal", ".|,", "Tables: the decimal mark.")] = None,
    date_order: Annotated[
        str | None, _option("--date-order", "dmy|mdy", "Tables: how to read 01/02/2024.")
    ] = None,
    encoding: Annotated[
        str | None, _option("--encoding", "NAME", "CSV: the encoding, such as cp1251.")
    ] = None,
    delimiter: Annotated[
        str | None, _option("--delimiter", "CHAR", "CSV: a sign, tab, space or none.")
    ] = None,
    quote: Annotated[str | None, _option("--quote", "CHAR", "CSV: the quote, or none.")] = None,
    escape: Annotated[
        str | None, _option("--escape", "CHAR", "CSV: what escapes a quote, or none.")
    ] = None,
    comment: Annotated[
        str | None, _option("--comment", "CHAR", "CSV: what starts a comment line, or none.")
    ] = None,
    header: Annotated[
        bool | None, _option("--header/--no-header", None, "CSV: whether a row names the columns.")
    ] = None,
    header_rows: Annotated[
        int | None, _option("--header-rows", "N", "CSV: rows that are joined into names.")
    ] = None,
    skip_rows: Annotated[
        int | None, _option("--skip-rows", "N", "CSV: lines above the table.")
    ] = None,
    skip_footer: Annotated[
        int | None, _option("--skip-footer", "N", "CSV: filled lines below the table.")
    ] = None,
    resize: Annotated[
        str | None, _option("--resize", "SIZE|H,W", "Image folders: store pixels of one size.")
    ] = None,
    skip_bad: Annotated[
        bool, _option("--skip-bad", None, "Images: leave damaged files out, and list them.")
    ] = False,
    images: Annotated[
        str | None, _option("--images", "DIR", "COCO: the folder that holds a JSON's photos.")
    ] = None,
    annotations: Annotated[
        str | None, _option("--annotations", "KIND", "COCO: instances (default) or keypoints.")
    ] = None,
) -> None:
    """Convert a table, arrays, CIFAR, image folders or COCO into shards."""
    options = dict(locals())
    from shardload._converter.convert import convert

    started = time.monotonic()
    with terminal.progress_bar("Converting") as progress:
        result = convert(options.pop("sources"), progress=progress, **options)
    if result.reused:
        terminal.line(f"{result.folder} is up to date; --force converts again.")
    else:
        terminal.line(f"Wrote {result.folder} in {time.monotonic() - started:.1f} s.")
    summary.describe(result.manifest)
    _show_how_to_load(result)


def _show_how_to_load(result: Converted) -> None:
    schema, splits = result.manifest.schema, list(result.manifest.splits)
    split = "" if len(splits) == 1 else f", split={'train' if 'train' in splits else splits[0]!r}"
    names = "batch"
    if schema.kind == "detection":
        names = "images, targets"
    elif set(schema.default) <= {"x", "cat", "y", "image", "label"}:
        names = ", ".join(schema.default) if schema.default[1:] else f"({schema.default[0]},)"
    size = 4 if schema.kind == "detection" else 256
    terminal.line()
    terminal.line("Load it with:")
    for code in (
        "import shardload",
        f"ds = shardload.open({str(result.folder)!r}{split})",
        f"for {names} in shardload.DataLoader(ds, batch_size={size}, shuffle=True):",
        "    ...",
    ):
        terminal.line(f"  {code}")
