"""Four GPUs on a machine that has none, and a record of every copy from one to another.

Their tensors say that they are on `cuda:N`, and compute with real values on the CPU. Mixing GPUs
is an error, as in CUDA. Streams do nothing. This patches torch for good, so it needs a process.
"""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.cuda.nccl
from torch.nn.parallel import comm
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from shardload._device import driver
from shardload._device.kernels import compiling
from support import cuda_on_cpu

COUNT = 4
COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
#: What a broken machine would have hung in.
between_gpus = []
#: Our kernels that have run, each with its GPU.
launched = set()


class OnGpu(torch.Tensor):
    """Only Python is told of its device. Autograd would ask CUDA for streams."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False

    def __new__(cls, values, device):
        made = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype
        )
        made.values_here, made.place = values, device
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        return _computed(function, arguments, keywords or {})

    device = property(lambda self: self.place)
    data = property(lambda self: OnGpu(self.values_here, self.place))

    def get_device(self):
        return self.place.index

    def cpu(self):
        return self.values_here.clone()

    def to(self, *arguments, copy=False, **keywords):
        device, dtype, *_ = torch._C._nn._parse_to(*arguments, **keywords)
        if device in (None, self.place):
            return super().to(dtype or self.dtype, copy=copy)
        return self.cpu() if device.type == "cpu" else super().to(device, dtype)

    def resize_(self, shape):
        return OnGpu(self.values_here.resize_(shape), self.place)

    def data_ptr(self):
        return self.values_here.data_ptr()

    def untyped_storage(self):
        return self.values_here.untyped_storage()

    def record_stream(self, stream):
        pass


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return _computed(function, arguments, keywords or {})


def _computed(function, arguments, keywords):
    given = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
    devices = {x.device for x in given if isinstance(x, OnGpu)}
    target = keywords.get("device") or torch.device("cpu")
    if function is COPIES[1]:
        target = given[0].device
    elif target.type == "cpu":
        target = next(iter(devices), target)
    target = torch.device("cuda", target.index or 0) if target.type == "cuda" else target
    if function in COPIES:
        if target.type == "cuda" and devices - {target}:
            between_gpus.append(f"{function} from {devices - {target}} to {target}")
    elif "like" not in function.name():
        assert len(devices) < 2, (function, devices)
    plain = {name: keywords[name] for name in keywords.keys() - {"device", "pin_memory"}}
    here = tree_map(lambda x: getattr(x, "values_here", x), (arguments, plain))
    result = function(*here[0], **here[1])
    if function._schema.is_mutable and result is not None and "batch_norm" not in function.name():
        return keywords.get("out", arguments[0])
    if target.type == "cpu":
        return result
    result = tree_map(lambda x: OnGpu(x, target) if isinstance(x, torch.Tensor) else x, result)
    return (
        result if not devices else return_and_correct_aliasing(function, arguments, plain, result)
    )


class Stream:
    stream_id = 0

    def __init__(self, device=0, **_):
        self.device_index = getattr(device, "index", device)
        self.device = torch.device("cuda", self.device_index)

    def nothing(self, *arguments):
        return self

    wait_stream = wait_event = record_event = record = synchronize = __enter__ = nothing

    def query(self):
        return True

    def elapsed_time(self, end):
        return 0

    def __exit__(self, *arguments):
        pass


def _install_kernels():
    """Ours run as C++. The driver agrees to lock any memory, and has no streams of its own."""

    def call(function, *arguments):
        if function == "cuStreamCreate":
            raise driver.Unavailable("pretended")
        return arguments[0] if function == "cuMemHostGetDevicePointer" else 1

    def launch(kernel, blocks, threads, *arguments):
        assert {x.device for x in arguments if isinstance(x, torch.Tensor)} <= {kernel.device}
        values = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in arguments]
        launched.add((kernel.function[1], kernel.device.index))
        cuda_on_cpu.launch(*kernel.function, blocks, threads, values)

    driver.call, driver.supports = call, lambda *arguments: True
    driver.context_of = compiling.context_of = lambda device: nullcontext()
    compiling.call = lambda function, *given: given if function == "cuModuleGetFunction" else 1
    compiling._loaded, compiling.Kernel.launch = lambda name, device: name, launch


def install():
    def context(*arguments):
        return nullcontext()

    torch.__future__.set_swap_module_params_on_conversion(True)
    gpu = SimpleNamespace(total_memory=8 << 30, multi_processor_count=46, uuid="none")
    for library in (torch.cuda, torch.accelerator):
        library.is_available, library.device_count = lambda: True, lambda: COUNT
        library.current_stream, library.set_stream = Stream, lambda stream: None
    torch.cuda.Stream = torch.cuda.Event = Stream
    torch.cuda._lazy_init, torch.cuda.current_device = lambda: None, lambda: 0
    torch.cuda.get_device_properties = lambda device: gpu
    torch.cuda.get_device_capability = lambda device=None: (7, 0)
    torch.cuda.is_bf16_supported = lambda *arguments, **keywords: True
    torch.cuda.device = type("device", (nullcontext,), {})
    torch.accelerator.device_index = context
    torch.accelerator.current_accelerator = lambda *arguments, **keywords: torch.device("cuda")
    for library in (comm, torch.cuda.nccl):
        for name in dir(library):
            if name.startswith(("broadcast", "reduce", "all_", "scatter", "gather")):
                setattr(library, name, lambda *_, name=name, **__: between_gpus.append(name))

    _install_kernels()

    def run(thread, plain=threading.Thread.run):
        with Factories():
            plain(thread)

    threading.Thread.run = run
    Factories().__enter__()
