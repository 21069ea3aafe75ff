"""From a loader's `transform=` to the work that is done on batches."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from shardload._errors import UsageError, warn
from shardload.transforms._base import Draws, Tilewise, Transform
from shardload.transforms._images import ImageTransform, Targets
from shardload.transforms._looped import Looped, check_for_pairs, expects_pil
from shardload.transforms._standardize import Standardize
from shardload.transforms._torchvision import flattened, name_of, translated
from shardload.transforms._values import BYTE_UNITS, Normalize, ToFloat


class Pipeline:
    """Works on a list of columns, each a tensor or a list with an entry per sample.

    It changes the first column; with `paired`, the first two, which are images and targets.
    """

    def __init__(
        self,
        transform: Any,
        paired: bool = False,
        keypoint_names: Sequence[Sequence[str]] = (),
        may_have_nan: bool = True,
    ) -> None:
        self.steps = _fused(_planned(list(flattened(transform)), paired))
        self.paired, self.keypoint_names, self.may_have_nan = paired, keypoint_names, may_have_nan
        self._batched = next(
            (i for i, step in enumerate(self.steps) if isinstance(step, Looped)), len(self.steps)
        )
        # Adding a step of another kind leaves a step's draws as they were.
        seen: Counter[str] = Counter()
        self._purposes = []
        for step in self.steps:
            seen[name := type(step).__name__] += 1
            self._purposes.append((name, seen[name]))

    @property
    def has_rest(self) -> bool:
        return self._batched < len(self.steps)

    def tilewise(self, like: torch.Tensor) -> tuple[Tilewise | None, int]:
        """What can be done to such samples while they are read, and how many steps that is."""
        start = int(bool(self.steps) and type(self.steps[0]) is _FloatForNormalize)
        step, found = self.steps[start] if self.steps else None, None
        if type(step) is Standardize:
            found = step.tilewise(like, self.may_have_nan)
        elif type(step) is Normalize:
            found = step.tilewise(like)
        return found, start + 1 if found else 0

    def ahead(self, columns: list[Any], draws: Draws, done: int = 0) -> list[Any]:
        """The leading steps that are ours. Runs in the loader's threads, on whole runs."""
        return self._apply(range(done, self._batched), columns, draws)

    def rest(self, columns: list[Any], draws: Draws) -> list[Any]:
        """The other steps, which may not be thread-safe. Runs on one batch as it is handed over."""
        return self._apply(range(self._batched, len(self.steps)), columns, draws)

    def _apply(self, numbers: range, columns: list[Any], draws: Draws) -> list[Any]:
        first = columns[0]
        targets = Targets(list(columns[1]), self.keypoint_names) if self.paired else None
        for number in numbers:
            step, own = self.steps[number], draws.named(*self._purposes[number])
            if isinstance(step, Looped):
                first = step(first, targets)
            elif isinstance(step, ImageTransform):
                first = step.on_batch(first, own, targets)
            elif type(step) is Standardize and number == 0:
                first = step.on_batch(first, own, self.may_have_nan)
            else:
                first = step.on_batch(first, own)
        return [first, targets.each, *columns[2:]] if targets else [first, *columns[1:]]


def _planned(given: list[Any], paired: bool) -> list[Transform | Looped]:
    """Once a sample has left our steps it may be anything, so torchvision's own then follow it."""
    steps: list[Transform | Looped] = []
    for number, step in enumerate(given):
        if not callable(step) or isinstance(step, type):
            raise UsageError(f"transform= takes a callable or a list of them, not {step!r}.")
        loop = steps[-1] if steps and isinstance(steps[-1], Looped) else None
        if isinstance(step, Transform):
            steps.append(step)
            continue
        # A pair is still a pair after any step, and v1's geometry would leave its target behind.
        ours = translated(step) if not loop or paired else None
        if ours is not None:
            steps += ours
            continue
        if paired:
            check_for_pairs(step)
        if loop:
            loop.steps.append(step)
            continue
        if name_of(step) not in ("", "Lambda"):
            warn(
                f"{name_of(step)} has no batched form with these arguments, so it runs on one"
                " sample at a time on the CPU, which is slow. See docs/images.md."
            )
        steps.append(Looped([step], expects_pil(given[number:])))
    return steps


def _fused(steps: list[Transform | Looped]) -> list[Transform | Looped]:
    fused: list[Transform | Looped] = []
    for step in steps:
        last = fused[-1] if fused else None
        rescaled = any(
            isinstance(x, Normalize) or (isinstance(x, ToFloat) and x.scale) for x in fused
        )
        if rescaled and isinstance(step, Standardize) and step.center.shape[1:] == (1, 1):
            raise UsageError(
                "Standardize has the statistics of pictures as they are stored, from 0 to 255."
                " Leave out the ToFloat, ToTensor or Normalize before it."
            )
        if type(step) is Normalize and type(last) is ToFloat and last.scale:
            if max(step.mean) > 1:
                warn(BYTE_UNITS.format(step))
            elif last.dtype == torch.float32:
                fused[-1] = _FloatForNormalize()
        fused.append(step)
    return fused


class _FloatForNormalize(ToFloat):
    """Leaves uint8 to `Normalize`, which converts it in the same pass."""

    def on_batch(self, batch: Any, draws: Draws, targets: Targets | None = None) -> Any:
        if isinstance(batch, torch.Tensor) and batch.dtype == torch.uint8:
            return batch
        return super().on_batch(batch, draws)
