"""A loader under Accelerate, whose `prepare` leaves any but torch's alone."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from math import prod
from typing import Any

from shardload._base.errors import UsageError
from shardload._device.nested import tensors_in
from shardload._order.division import Division


def join(accelerator: Any, loader: Any) -> None:
    divide(accelerator, loader)
    loader.advances_sampler = True
    if epochs := loader.own_order:
        epochs.consecutive = True
        loader.total_batch_size = epochs.batch_size * epochs.ranks().size
    elif size := getattr(loader.batch_sampler, "batch_size", None):
        loader.total_batch_size = size * accelerator.num_processes
    loader.suggest_device(accelerator.device if accelerator.device_placement else "cpu")
    loader.wrap_pass = partial(marked, accelerator.gradient_state, 0)
    if "gather" not in vars(accelerator):
        accelerator.gather = partial(_if_even, accelerator.gather, accelerator.gradient_state)


def _if_even(gather: Callable[[Any], Any], gradient_state: Any, tensor: Any) -> Any:
    """Tensors of different sizes would abort gloo and stall NCCL, and no hook comes before that."""
    from accelerate.utils import gather_object

    if getattr(gradient_state.active_dataloader, "may_be_uneven", False):
        sizes = gather_object([tuple(each.numel() for each in tensors_in(tensor))])
        if len({*sizes}) > 1:
            raise UsageError(
                "This loader repeats no samples, so the ranks' last batches differ in size and"
                " cannot be gathered. For gather_for_metrics, use"
                " shardload.integrations.accelerate.prepare(accelerator, loader, for_metrics=True)."
                " In training, gather a mean, or pass drop_last=True."
            )
    return gather(tensor)


def divide(accelerator: Any, loader: Any) -> None:
    if accelerator.split_batches and accelerator.num_processes > 1:
        raise UsageError(
            "split_batches does not apply to a shardload loader, whose batch_size is per rank."
            " Leave it out, and divide batch_size by the number of processes."
        )
    mesh = getattr(accelerator, "torch_device_mesh", None)
    names = mesh.mesh_dim_names if mesh else ()
    alike = prod(mesh[name].size() for name in ("tp", "cp") if name in names)  # type: ignore[index]
    rank, ranks = accelerator.process_index // alike, accelerator.num_processes // alike
    loader.divide_for("Accelerate", rank, ranks, streams=True)


def marked(
    gradient_state: Any, remainder: int, batches: Iterator[Any], division: Division | None
) -> Iterator[Any]:
    """Tells Accelerate when the epoch is ending, and how many samples are then not repeats."""
    from accelerate.data_loader import DataLoaderStateMixin

    pairs = _with_last_marked(batches)
    if division:  # counted, since reading a batch ahead would move the loader's state
        pairs = ((batch, n == division.steps) for n, batch in enumerate(batches, 1))
        if division.dealt > (left := division.length - division.start):
            remainder = left - division.dealt_before(division.steps - 1)
    current = DataLoaderStateMixin()
    current.gradient_state = gradient_state
    current.begin()
    current.remainder = remainder
    try:
        for n, (batch, current.end_of_dataloader) in enumerate(pairs, 1):
            if division and division.dealt % division.ranks:
                current.may_be_uneven = n >= division.steps - 1
            yield batch
    finally:
        current.end()


def _with_last_marked(batches: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    held = list(islice(batches, 1))
    for batch in batches:
        yield held.pop(), False
        held.append(batch)
    if held:
        yield held.pop(), True
