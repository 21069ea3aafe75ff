"""Copying from the host to a device, through pinned memory where that is a GPU."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch

from shardload._device.gpus import CPU
from shardload._device.resident import Resident
from shardload._device.streams import Mark, aside, keep_for_current_stream, side_stream
from shardload._device.tiles import Tilewise
from shardload._memory import for_batches
from shardload._nested import map_tensors
from shardload._turns import out_of_turn

Array: TypeAlias = np.ndarray | torch.Tensor
_STAGE_BYTES = 1 << 24
_PAGEABLE_BYTES = 1 << 14  # CUDA may wait with a larger copy from memory that is not pinned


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
    #: The GPU that decodes, if not `device`. torchvision rebuilds its decoder for each other one.
    decoder: torch.device | None = None
    #: Whether plain JPEGs are left to the next step, which decodes what it needs of them.
    leaves_jpegs: bool = False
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
            return array.to(self.device)
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda" and array.size and not self._holds(array):
            tensor = torch.empty(array.shape, dtype=tensor.dtype, device=CPU, pin_memory=True)
            tensor.numpy()[...] = array  # torch keeps this buffer until the copy is done
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        """Results are complete when the block ends. Pass them to `keep_for_current_stream`."""
        with aside(self.device):
            try:
                yield
            finally:
                with out_of_turn(self.device.type == "cuda"):
                    Mark(self.device).wait()
                self._in_flight.clear()

    def _holds(self, array: np.ndarray) -> bool:
        return any(0 <= array.ctypes.data - t.data_ptr() < t.numel() for t in self._in_flight)


def beside(tensor: torch.Tensor, values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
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
    return [piece.view(shape) for piece, shape in zip(pieces, shapes.tolist(), strict=True)]


def copy_ahead(batch: Any, device: torch.device) -> Callable[[], Any]:
    """Start copying any batch; the function returned gives it, ready on the current stream."""
    if device.type != "cuda":
        moved = map_tensors(lambda tensor: tensor.to(device), batch, device)
        return lambda: moved

    def send(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.requires_grad or tensor.layout != torch.strided:
            return tensor.to(device)  # made on the caller's stream, so it is copied there too
        with aside(device):
            # Always a buffer of our own: the data set may refill its tensor while the copy runs.
            pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            return pinned.to(device, non_blocking=True)

    moved = map_tensors(send, batch, device)
    copied = side_stream(device).record_event()

    def receive() -> Any:
        torch.cuda.current_stream(device).wait_event(copied)
        keep_for_current_stream(moved)
        return moved

    return receive


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def _take_to_gpu(table: torch.Tensor, index: torch.Tensor, out: torch.Tensor) -> None:
    """Through two pinned buffers, of which one is filled while the other is copied."""
    rows = min(len(out), max(1, _STAGE_BYTES * len(out) // out.nbytes))
    stages: deque[tuple[torch.Tensor, Callable[[], None]]] = deque()
    for some, target in zip(index.split(rows), out.split(rows), strict=True):
        if len(stages) < 2:
            pinned = torch.empty(
                (rows, *out.shape[1:]), dtype=out.dtype, device=CPU, pin_memory=True
            )
        else:
            pinned, wait = stages.popleft()
            wait()
        pinned = pinned if len(some) == rows else pinned[: len(some)]
        target.copy_(torch.index_select(table, 0, some, out=pinned), non_blocking=True)
        stages.append((pinned, Mark(out.device).wait))
