"""All checks, in order. The GPUs are touched only by child processes."""

import os
from collections.abc import Iterable, Iterator

from shardload._doctor import bandwidth, child, data, driver, host, pairs
from shardload._doctor.finding import Finding


def examine(
    location: str | None, split: str | None, ranks: int | None, deadline: float
) -> Iterable[Finding]:
    ranks = ranks or _from_launcher("LOCAL_WORLD_SIZE") or None
    if _from_launcher("WORLD_SIZE") < 2:
        return _on_this_rank(location, split, ranks, deadline)
    from shardload._doctor.agreement import on_all_ranks  # imports torch

    return on_all_ranks(
        lambda: list(_on_this_rank(location, split, ranks, deadline)), location, split, deadline
    )


def is_first_rank() -> bool:
    return not _from_launcher("RANK")


def _on_this_rank(
    location: str | None, split: str | None, ranks: int | None, deadline: float
) -> Iterator[Finding]:
    gpus = []
    survey = child.run(child.module("_doctor.probes", "survey", deadline), deadline)
    if survey.fault:
        remedy = "Check that `import torch` and nvidia-smi work, and look for Xid errors in dmesg."
        yield Finding("driver", "failure", f"Starting torch and CUDA {survey.fault}.", remedy)
    else:
        gpus = survey.result["gpus"]
        yield from driver.check(survey.result, deadline, ranks)
    if gpus and not _from_launcher("LOCAL_RANK"):  # one rank does these for its machine
        yield from (bandwidth.check(gpu, deadline) for gpu in range(len(gpus)))
        yield from pairs.check(len(gpus), deadline)
    yield from host.check(ranks or len(gpus) or 1, with_gpus=bool(gpus))
    if location is not None:
        yield from data.check(location, split, min((gpu["memory"] for gpu in gpus), default=None))


def _from_launcher(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
