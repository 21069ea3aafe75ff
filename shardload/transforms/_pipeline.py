"""From a loader's `transform=` to the work that is done on batches."""

from collections.abc import Callable
from typing import Any

import torch

from shardload._errors import UsageError
from shardload.transforms._base import Draws, Transform


class Pipeline:
    """Works on a list of columns, each a tensor or a list with an entry per sample.

    It changes the first column; with `paired`, the first two, which are images and targets.
    """

    def __init__(self, transform: Any, paired: bool = False) -> None:
        steps = list(transform) if isinstance(transform, list | tuple) else [transform]
        self.steps: list[Callable[..., Any]] = [step for step in steps if step is not None]
        self.paired = paired
        for step in self.steps:
            if not callable(step) or isinstance(step, type):
                raise UsageError(f"transform= takes a callable or a list of them, not {step!r}.")
        self._batched = next(
            (i for i, step in enumerate(self.steps) if not isinstance(step, Transform)),
            len(self.steps),
        )

    @property
    def has_rest(self) -> bool:
        return self._batched < len(self.steps)

    def ahead(self, columns: list[Any], draws: Draws) -> list[Any]:
        """The leading steps that are ours. Runs in the loader's threads, on whole runs."""
        return self._apply(range(self._batched), columns, draws)

    def rest(self, columns: list[Any], draws: Draws) -> list[Any]:
        """The other steps, which may not be thread-safe. Runs on one batch as it is handed over."""
        return self._apply(range(self._batched, len(self.steps)), columns, draws)

    def _apply(self, numbers: range, columns: list[Any], draws: Draws) -> list[Any]:
        first = columns[0]
        for number in numbers:
            step = self.steps[number]
            if isinstance(step, Transform):
                first = step.on_batch(first, draws.named(number))
            else:
                first = torch.stack([step(row) for row in first.cpu()]).to(first.device)
        return [first, *columns[1:]]
