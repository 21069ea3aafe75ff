"""A loader under Lightning's Trainer, which leaves any but torch's alone."""

from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from weakref import ref

from shardload._base.errors import UsageError, warn


def join(trainer: Any, loader: Any) -> None:
    if (device := trainer.strategy.root_device).type in ("cpu", "cuda"):
        loader.suggest_device(device)
    connector = getattr(trainer, "_accelerator_connector", None)
    ranks = trainer.distributed_sampler_kwargs
    if ranks and getattr(connector, "use_distributed_sampler", True):
        loader.divide_for("Lightning", ranks["rank"], ranks["num_replicas"])
    if loader.own_order and trainer.ckpt_path and trainer.state.fn == "fit":
        loader.own_order.on_follow = partial(_resume, ref(trainer), ref(loader))


def _resume(its_trainer: ref[Any], its_loader: ref[Any], epoch: int) -> None:
    """Naming the epoch is the last thing that Lightning does before it goes on with it."""
    if (loader := its_loader()) is None or (trainer := its_trainer()) is None:
        return
    epochs, loop = loader.own_order, trainer.fit_loop
    epochs.on_follow = None
    try:
        # It hands states over as it sets its loaders up. `estimated_stepping_batches` makes it do
        # that before it has read them, and from an epoch's end it never does.
        withheld = loop._combined_loader_states_to_load  # noqa: SLF001
        loaders = loop._combined_loader.flattened if loop._combined_loader else []  # noqa: SLF001
    except AttributeError:
        warn(
            "This version of Lightning may not restore the loader after estimated_stepping_batches,"
            " and may end the epoch early if the global batch size has changed."
        )
        return
    stateful = [each for each in loaders if hasattr(each, "load_state_dict")]
    for number, (each, state) in enumerate(zip(stateful, withheld, strict=False)):
        if each is loader and state:
            withheld[number] = {}  # or a loader that it asks for anew would go back to it
            # Between epochs, the data may change.
            with nullcontext() if loop.restarting else suppress(UsageError):
                epochs.restore(state)
    if any(each is loader for each in loaders):
        epochs.followed = loop.epoch_progress.current.started - 1
        epochs.follow_epoch(epoch)
    alone = [*map(id, loaders)] == [id(loader)]
    if loop.restarting and alone and trainer.num_training_batches == len(loader):
        _count_steps_anew(loop.epoch_loop.batch_progress, len(loader), epochs.upcoming().division)


def _count_steps_anew(progress: Any, steps: int, rest: Any) -> None:
    """It ends an epoch by its count of steps, which may have been of another size."""
    if not (counts := progress.current).ready or not (rest.start or progress.is_last_batch):
        return
    shift = (steps - rest.steps if rest.start else steps) - counts.ready
    for name in ("ready", "started", "processed", "completed"):
        setattr(counts, name, getattr(counts, name) + shift)
