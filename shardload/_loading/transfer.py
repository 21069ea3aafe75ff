"""Getting data onto a device. All handling of pinned memory and CUDA streams is here."""

import gc
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch

from shardload._memory import for_batches
from shardload._nested import map_tensors, tensors_in

Array: TypeAlias = np.ndarray | torch.Tensor
CPU = torch.device("cpu")
_STAGE_BYTES = 1 << 24
_side_streams: dict[torch.device, torch.cuda.Stream] = {}
_side_streams_lock = threading.Lock()


class Transfer:
    """One piece of work for one device: `take` rows into an `empty` tensor, or `allocate` on the
    host, fill, and `send`.

    Buffers from `allocate` may be sent only inside `on_side_stream`, which runs beside the training
    stream. Their memory is used again only once nothing refers to it.
    """

    def __init__(self, device: torch.device = CPU, decode: str = "cpu", pin: bool = False) -> None:
        self.device, self.decode = device, decode
        self._pin = pin or device.type == "cuda"
        self._in_flight: list[torch.Tensor] = []

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if not self._pin or not math.prod(shape):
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

    def send(self, array: np.ndarray) -> torch.Tensor:
        """The array as a tensor on the device. On the CPU the two share memory."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda" and array.size and not self._holds(array):
            tensor = torch.empty(array.shape, dtype=tensor.dtype, device=CPU, pin_memory=True)
            tensor.numpy()[...] = array  # torch keeps this buffer until the copy is done
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        """Results are complete when the block ends. Pass them to `keep_for_current_stream`."""
        if self.device.type != "cuda":
            yield
            return
        stream = side_stream(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            try:
                yield
            finally:
                done = torch.cuda.Event(blocking=True)  # sleeps, where the default would spin
                done.record(stream)
                done.synchronize()
                self._in_flight.clear()

    def _holds(self, array: np.ndarray) -> bool:
        return any(0 <= array.ctypes.data - t.data_ptr() < t.numel() for t in self._in_flight)


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def _take_to_gpu(table: torch.Tensor, index: torch.Tensor, out: torch.Tensor) -> None:
    """Through two pinned buffers, of which one is filled while the other is copied."""
    rows = min(len(out), max(1, _STAGE_BYTES * len(out) // out.nbytes))
    stages: deque[tuple[torch.Tensor, torch.cuda.Event]] = deque()
    for some, target in zip(index.split(rows), out.split(rows), strict=True):
        if len(stages) < 2:
            pinned = torch.empty(
                (rows, *out.shape[1:]), dtype=out.dtype, device=CPU, pin_memory=True
            )
            copied = torch.cuda.Event(blocking=True)
        else:
            pinned, copied = stages.popleft()
            copied.synchronize()
        pinned = pinned if len(some) == rows else pinned[: len(some)]
        target.copy_(torch.index_select(table, 0, some, out=pinned), non_blocking=True)
        copied.record(torch.cuda.current_stream(out.device))
        stages.append((pinned, copied))


def side_stream(device: torch.device) -> torch.cuda.Stream:
    """One per GPU for good, because torch pools freed memory by stream."""
    with _side_streams_lock:
        if not _side_streams and hasattr(os, "register_at_fork"):
            # Freeing a batch calls CUDA, which aborts a forked child, such as a worker of torch's
            # loader. So children must not collect the garbage that they inherit.
            os.register_at_fork(after_in_child=gc.freeze)
        if device not in _side_streams:
            _side_streams[device] = torch.cuda.Stream(device)
        return _side_streams[device]


def keep_for_current_stream(data: Any, unfinished: Sequence[torch.cuda.Stream] = ()) -> None:
    """Keep the stream that made this memory from reusing it while the caller's kernels read it."""
    streams = {made_on.device: torch.cuda.current_stream(made_on.device) for made_on in unfinished}
    for made_on in unfinished:
        if made_on != streams[made_on.device]:
            streams[made_on.device].wait_stream(made_on)
    for tensor in tensors_in(data):
        if tensor.is_cuda and tensor.layout == torch.strided:
            if (device := tensor.device) not in streams:
                streams[device] = torch.cuda.current_stream(device)
            tensor.record_stream(streams[device])


def current_streams(devices: list[torch.device]) -> list[int]:
    """Cheap to ask for every batch, to notice that the caller has changed streams."""
    return [torch.accelerator.current_stream(device.index).stream_id for device in devices]


def copy_ahead(batch: Any, device: torch.device) -> Callable[[], Any]:
    """Start copying any batch; the function returned gives it, ready on the current stream."""
    if device.type != "cuda":
        moved = map_tensors(lambda tensor: tensor.to(device), batch, device)
        return lambda: moved
    stream = side_stream(device)

    def send(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.requires_grad or tensor.layout != torch.strided:
            return tensor.to(device)  # made on the caller's stream, so it is copied there too
        # Always a buffer of our own: the data set may refill its tensor while the copy runs.
        pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        with torch.cuda.stream(stream):
            return pinned.to(device, non_blocking=True)

    moved = map_tensors(send, batch, device)
    copied = stream.record_event()

    def receive() -> Any:
        torch.cuda.current_stream(device).wait_event(copied)
        keep_for_current_stream(moved)
        return moved

    return receive
