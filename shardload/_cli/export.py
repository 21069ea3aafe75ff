from typing import Annotated

import typer

from shardload._cli import terminal
from shardload._text import plural

EXAMPLES = terminal.examples("export ds.shards ds.parquet", "export ds.shards ds.zarr --split test")


def command(
    dataset: terminal.DatasetArgument,
    out: Annotated[str, typer.Argument(metavar="OUT", help="A new NAME.parquet or NAME.zarr.")],
    split: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Only this split. Default: all, each in a file or group of its own.",
        ),
    ] = None,
) -> None:
    """Write a data set as Parquet or Zarr."""
    from shardload._converter.export import export

    with terminal.progress_bar("Exporting") as progress:
        rows = export(dataset, out, split, progress)
    splits = ", ".join(f"{name} ({plural(count, 'sample')})" for name, count in rows.items())
    terminal.line(f"Wrote {out}: {splits}.")
