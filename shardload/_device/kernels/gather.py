"""Copying rows by their addresses, mostly out of the host's memory."""

import numpy as np
import torch

from shardload._device.kernels.compiling import kernel, usable
from shardload._store.copying import numpy_take
from shardload._store.shard import CODING, PLACE, SERIES, SIZE, WIDTH
from shardload._store.values import Found, copy_values

_BLOCKS, _THREADS = 32, 512  # fewer do not fill the link, and more would hold up training
_LOCAL_BLOCKS = 4096  # for rows in the GPU's own memory
_CODE_BLOCKS = 256  # each code that is read is then looked up and written
_READ_BYTES, _CODE_READ_BYTES, _LINE_BYTES = 16, 4, 128


def prepare(device: torch.device) -> None:
    """Raises `Unavailable` now, if `gather` would."""
    if device.type == "cuda":
        kernel("gather", device)


def can_gather(device: torch.device) -> bool:
    return device.type != "cuda" or usable("gather", device)


def gather(
    addresses: torch.Tensor,
    out: torch.Tensor,
    places: torch.Tensor | None = None,
    local: bool = False,
) -> None:
    """`out` is contiguous, with a row for each address: the one in `places`, or else the next.

    For a GPU, the memory must be locked, or else be its own: `local`.
    """
    if not out.numel():
        return
    if not out.is_cuda:
        return _twin(addresses, torch.zeros_like(addresses), places, out)
    row_bytes = out.nbytes // (rows := out.shape[0])
    blocks, slots, line = _grid(rows, row_bytes, _READ_BYTES, _LOCAL_BLOCKS if local else _BLOCKS)
    where = addresses, 0 if places is None else places
    kernel("gather", out.device).launch(blocks, _THREADS, *where, out, rows, row_bytes, slots, line)


def expand(
    addresses: torch.Tensor,
    tables: torch.Tensor,
    out: torch.Tensor,
    width: int,
    places: torch.Tensor | None = None,
    local: bool = False,
) -> None:
    """Like `gather`, for rows that may be codes. Any will do, but those of `width` are quickest.

    A row's entry in `tables` is its dictionary's address on the device plus its codes' width, or 0
    for full values. Any 16-bit code must be safe to look up there.
    """
    if not out.numel():
        return
    if not out.is_cuda:
        return _twin(addresses, tables, places, out)
    count = out.numel() // (rows := out.shape[0])
    most = _LOCAL_BLOCKS if local else _CODE_BLOCKS
    blocks, slots, line = _grid(rows, count * (width or out.itemsize), _CODE_READ_BYTES, most)
    where = addresses, tables, 0 if places is None else places
    sizes = rows, count, out.itemsize, slots, line
    kernel("gather.expand", out.device).launch(blocks, _THREADS, *where, out, *sizes)


def _grid(rows: int, row_bytes: int, read_bytes: int, most: int) -> tuple[int, int, int]:
    """The blocks, a row's threads, and the alignment of its first read."""
    line = _LINE_BYTES if row_bytes >= _LINE_BYTES else read_bytes
    slots = ((row_bytes + line - 2) // line + 1) * (line // read_bytes)  # wherever a row starts
    return min(most, -(-rows * slots // _THREADS)), slots, line


def _twin(
    addresses: torch.Tensor, tables: torch.Tensor, places: torch.Tensor | None, out: torch.Tensor
) -> None:
    codings, entries = np.zeros((len(out), len(CODING)), np.int64), tables.numpy()
    codings[:, WIDTH], codings[:, PLACE] = entries & 3, entries & ~3
    codings[:, SIZE], codings[:, SERIES] = 256 ** codings[:, WIDTH], entries
    found = Found(addresses.numpy(), codings, np.dtype(f"u{out.itemsize}"), [])
    values = out.view(len(out), -1).view(torch.uint8).numpy().view(found.dtype)
    copy_values(found if places is None else found[places.argsort().numpy()], values, numpy_take)
