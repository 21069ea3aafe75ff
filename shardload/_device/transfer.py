"""Copying from the host to a device, through pinned memory where that is a GPU."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from shardload._base.memory import for_batches
from shardload._base.threads import out_of_turn, pause
from shardload._device.crossing import moved
from shardload._device.gpus import CPU
from shardload._device.nested import map_tensors
from shardload._device.resident import Resident
from shardload._device.streams import Mark, keep_for_current_stream, on_side_stream, own_stream

_TILE_VALUES = 1 << 19  # for each thread that works on it
_LEAST_TILE_THREADS = 2  # in a smaller tile, the calls cost more than the cache saves
Array: TypeAlias = np.ndarray | torch.Tensor
STAGE_BYTES = 1 << 23  # for a thread that copies; larger pieces leave the processor's cache
_PAGEABLE_BYTES = 1 << 14  # CUDA may wait with a larger copy from memory that is not pinned


class Tilewise(NamedTuple):
    """A transform that keeps the shape, for a few samples at a time."""

    dtype: torch.dtype  # of the result
    #: Takes the samples and the tensor to fill. If they are of one type, they may be one tensor.
    apply: Callable[[torch.Tensor, torch.Tensor], None]


def tile_values() -> int:
    return _TILE_VALUES * max(torch.get_num_threads(), _LEAST_TILE_THREADS)


def tiles(batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """On another device, the whole batch."""
    if not batch.is_cpu or not batch.numel():
        return (batch,)
    return batch.split(max(1, tile_values() * len(batch) // batch.numel()))


@dataclass
class Transfer:
    """Where one read goes, and how: the `to` of `Source.read`.

    `take` rows into an `empty` tensor; or `allocate` on the host, fill, and `send`. Buffers from
    `allocate` may be sent only inside `on_side_stream`. Their memory is used again only once
    nothing refers to it.
    """

    device: torch.device = CPU
    decode: str = "cpu"  # "auto" lets a GPU decode
    pin: bool = False  # also for the CPU
    #: For each source that has them, the rows that this device reads by itself.
    resident: Mapping[Any, Resident[Any]] = field(default_factory=dict)
    #: Changes the first field of dense rows as they are copied.
    tilewise: Tilewise | None = None
    #: Whether photos are left to the next step, which decodes what it needs of them.
    leaves_photos: bool = False
    cores: int = 1  # for the photos that a GPU leaves to Pillow
    #: To call once the GPU has finished. Each says whether it has found a result to be wrong.
    checks: list[Callable[[], bool]] = field(default_factory=list)
    _in_flight: list[torch.Tensor] = field(default_factory=list)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if not (self.pin or self.device.type == "cuda") or not math.prod(shape):
            return for_batches(shape, dtype)
        size = math.prod(shape) * dtype.itemsize
        pinned = torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=True)
        self._in_flight.append(pinned)
        return pinned.numpy().view(dtype).reshape(shape)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A tensor for `take` to fill: on the device if that is a GPU, else on the host."""
        on_gpu, size = self.device.type == "cuda", math.prod(shape) * dtype.itemsize
        if on_gpu or not size:
            return torch.empty(shape, dtype=dtype, device=self.device if on_gpu else CPU)
        return torch.from_numpy(self.allocate((size,), np.dtype(np.uint8))).view(dtype).view(shape)

    def take(self, table: Array, index: Array, out: Array) -> None:
        """`out[:] = table[index]`, where `out` is on the host or from `empty`.

        NumPy's `take` would first copy all of a table that is not contiguous.
        """
        table, index, out = map(_tensor, (table, index, out))
        if not out.is_cuda:
            torch.index_select(table, 0, index, out=out)
        elif out.numel():
            _take_to_gpu(table, index, out)

    def send(self, array: Array) -> torch.Tensor:
        """The array as a tensor on the device. On the CPU the two share memory."""
        if isinstance(array, torch.Tensor):
            return moved(array, self.device)
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda" and array.size and not self._holds(array):
            tensor = torch.empty(array.shape, dtype=tensor.dtype, device=CPU, pin_memory=True)
            tensor.numpy()[...] = array  # torch keeps this buffer until the copy is done
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        """Results are complete when the block ends. Pass them to `keep_for_current_stream`."""
        with on_side_stream(self.device):
            try:
                yield
            finally:
                with out_of_turn(self.device.type == "cuda"):
                    Mark(self.device).wait()
                self._in_flight.clear()

    def must_repeat(self) -> bool:
        """After `on_side_stream`. The checks see to it that the same read then goes otherwise."""
        found = [check() for check in self.checks]
        self.checks.clear()
        return any(found)

    def _holds(self, array: np.ndarray) -> bool:
        return any(0 <= array.ctypes.data - t.data_ptr() < t.numel() for t in self._in_flight)


def on_device_of(
    tensor: torch.Tensor, values: Any, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Numbers on the tensor's device, without waiting for its stream."""
    if tensor.is_cuda and isinstance(values, np.ndarray) and values.nbytes > _PAGEABLE_BYTES:
        # NumPy copies in this thread, where torch would set OpenMP's threads spinning.
        return Transfer(tensor.device).send(np.require(values, None, ["C", "W"])).to(dtype)
    numbers = torch.tensor(values, dtype=dtype, device="cpu")
    if tensor.is_cuda and numbers.nbytes > _PAGEABLE_BYTES:
        numbers = numbers.pin_memory()
    return numbers.to(tensor.device, non_blocking=True)


def unpacked(flat: torch.Tensor, shapes: np.ndarray) -> list[torch.Tensor]:
    """The tensors of these shapes that lie end to end in `flat`. Each counts its own writes."""
    pieces = flat.unsafe_split_with_sizes(shapes.prod(axis=1).tolist()) if len(shapes) else ()
    # In place, since making and freeing a second tensor for each takes twice as long.
    return [piece.resize_(shape) for piece, shape in zip(pieces, shapes.tolist(), strict=True)]


def copy_ahead(batch: Any, device: torch.device) -> Callable[[], Any]:
    """Start copying any batch; the function returned gives it, ready on the current stream."""
    if device.type != "cuda":
        sent = map_tensors(lambda tensor: tensor.to(device), batch, device)
        return lambda: sent

    def send(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.requires_grad or tensor.layout != torch.strided:
            return moved(tensor, device)  # made on the caller's stream, so it is copied there too
        with on_side_stream(device):
            # Always a buffer of our own: the data set may refill its tensor while the copy runs.
            pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            return pinned.to(device, non_blocking=True)

    sent = map_tensors(send, batch, device)
    copied = own_stream(device).record_event()

    def receive() -> Any:
        torch.cuda.current_stream(device).wait_event(copied)
        keep_for_current_stream(sent)
        return sent

    return receive


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def _take_to_gpu(table: torch.Tensor, index: torch.Tensor, out: torch.Tensor) -> None:
    """Through two pinned buffers, of which one is filled while the other is copied."""
    rows = max(1, STAGE_BYTES * min(torch.get_num_threads(), 2) * len(out) // out.nbytes)
    pieces = (
        [*zip(index.split(rows), out.split(rows), strict=True)]
        if rows < len(out)
        else [(index, out)]
    )
    stages: deque[tuple[torch.Tensor, Mark]] = deque()
    for number, (some, target) in enumerate(pieces):
        if number < 2:
            pinned = torch.empty(target.shape, dtype=out.dtype, device=CPU, pin_memory=True)
        else:
            pinned, copied = stages.popleft()
            copied.wait()
            pause()
            pinned = pinned if len(some) == rows else pinned[: len(some)]
        target.copy_(torch.index_select(table, 0, some, out=pinned), non_blocking=True)
        if number + 2 < len(pieces):  # torch itself keeps the last two until they are copied
            stages.append((pinned, Mark(out.device)))
