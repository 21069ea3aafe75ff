"""One pass over a readable source: how long each run is, and which thread takes it where."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch

from shardload._data.shards import Shards, shards_in
from shardload._data.tensors import Tensors
from shardload._device.kernels.gather import can_gather
from shardload._device.kernels.shuffle import shuffled
from shardload._device.mixing import mixed
from shardload._device.streams import Mark, aside, current_streams, keep_for_current_stream
from shardload._engine import stages
from shardload._engine.budget import LARGE_RUN_SHARE
from shardload._engine.plan import Plan
from shardload._engine.routes import refused
from shardload._engine.stages import Share, Step
from shardload._engine.threads import Task, finish, in_threads
from shardload._order.mixing import Mixed
from shardload._order.permutation import Permutation
from shardload._order.schedule import Run
from shardload._sampling.runs import Runs, ScheduledRuns
from shardload._stopping import pause
from shardload._turns import in_turn

_MAX_STEPS = 2048  # in a run, whose batches are all cut at once
_HEAD_START = 0.02  # seconds for the first batch, before a route is filled beside the pass
_FIRST_DIRECT_BYTES = 1 << 23  # a quarter of a millisecond of the link
_DIRECT_GROWTH = 16  # from run to run; each costs the host the same, however short

FindRun = Callable[[], Run]


@dataclass
class Learnt:
    """What one pass leaves to the next."""

    step_bytes: float = 0  # from the runs, since transforms and decoding change it
    read_share: float = 1  # of those bytes, what is read before any transform
    finished_a_pass: bool = False

    def steps_in(self, size: float) -> int:
        return max(1, min(int(size // self.step_bytes), _MAX_STEPS)) if self.step_bytes else 1

    def note(self, shares: list[Share]) -> None:
        found = sum(share.bytes for share in shares) / len(shares[0].sizes)
        self.step_bytes = max(found, 0.9 * self.step_bytes)  # photos differ, so lean large
        self.read_share = shares[0].read_bytes / shares[0].bytes


@dataclass
class Reading:
    plan: Plan
    runs: Runs
    key: int  # of the transforms' draws
    learnt: Learnt
    _ended: bool = False
    _turn: threading.Lock = field(default_factory=threading.Lock)

    def steps(self) -> Generator[Step, None, None]:
        """Threads stage rows until the route is ready, and again if it is given up."""
        plan, readers = self.plan, {each.reader for each in shards_in(self.plan.source)}
        if plan.route.name != "cache" or self._needs_threads():
            for reader in readers:
                reader.check_files()
        fetches = [task for reader in readers for task in reader.background_tasks()]
        # After a whole pass, they are evidently too short to fill it beside them.
        if plan.route.unfilled and (plan.demanded or (self.learnt.finished_a_pass and not fetches)):
            finish(self._fills(0), plan.budget)
        while not self._ended:
            if plan.demanded and (why := plan.route.refusal):
                raise refused(why)
            if self._needs_threads():
                yield from self._staged(fetches + self._fills(_HEAD_START))
            else:
                yield from self._from_cache() if plan.route.name == "cache" else self._direct()
        self.learnt.finished_a_pass = True

    def _needs_threads(self) -> bool:
        residents = self.plan.route.residents
        return not residents or not all(
            (each := residents.get((device, leaf))) and each.ready
            for device in self.plan.read_to
            for leaf in self.plan.source.leaves()
        )

    def _fills(self, after: float) -> list[Task]:
        def fill() -> None:
            pause(after)
            for resident in unfilled:
                resident.fill()

        unfilled = self.plan.route.unfilled
        # The driver locks one shard at a time.
        threads = self.plan.budget.threads if self.plan.route.name == "cache" else 1
        return [fill] * threads if unfilled else []

    def _runs(
        self, claim: Callable[[int], FindRun | None], steps: Callable[[int], int], staged: bool
    ) -> Iterator[FindRun]:
        """For as long as they go this way. `steps` gives a run's length from the one before."""
        count = 0
        while self._needs_threads() == staged:
            if not (find_run := claim(count := steps(count))):
                self._ended = True
                return
            yield find_run

    def _staged(self, background: list[Task]) -> Iterator[Step]:
        for leaf in self.plan.source.leaves():
            for device in {t.device for t in leaf.tensors} if isinstance(leaf, Tensors) else ():
                Mark(device).wait()  # the side stream will read them
        budget = self.plan.budget
        # The first batch comes soonest with no other thread starting beside OpenMP's, and a run's
        # size must be known before there are several.
        first = budget.threads if self.learnt.step_bytes and budget.cores_each == 1 else 1

        def length(before: int) -> int:
            """From one step on, so that the first batch comes at once."""
            most = self.learnt.steps_in(budget.run_bytes)
            share = max(self.runs.fair_share(budget.threads), most // 4 * (budget.cores_each > 1))
            return min(most, 4 * before or 1, share)

        runs = self._runs(self.runs.next, length, staged=True)
        with closing(in_threads(self._prepare, runs, budget, background, first)) as prepared:
            for shares, steps in prepared:
                yield from stages.handed_over(self.plan, shares, steps)

    def _prepare(self, find_run: FindRun) -> tuple[list[Share], list[Step]]:
        """In a thread. What it returns is complete."""
        with in_turn(self._turn if self.plan.budget.by_turns else None):
            run, source = find_run(), self.plan.source
            if self.runs.ahead and any(each.reader.wants_notice for each in shards_in(source)):
                for leaf, _, indices in source.locate(self.runs.ahead(run.positions)):
                    if isinstance(leaf, Shards):
                        leaf.ask_ahead(indices)
            shares = stages.shared_out(self.plan, run, self.key)
            for share in shares:
                with share.to.on_side_stream():
                    stages.read(self.plan, share)
                    stages.transform(self.plan, share)
            self.learnt.note(shares)
            return shares, stages.cut_into_steps(shares)

    def _from_cache(self) -> Iterator[Step]:
        """A run is a few kernels on the caller's stream. Threads would only add their hand-offs."""
        size = self.plan.gpu_memory * LARGE_RUN_SHARE
        for find_run in self._runs(self._claim(), lambda _: self.learnt.steps_in(size), False):
            with torch.inference_mode(False):  # the run may outlast the caller's block
                shares = stages.shared_out(self.plan, find_run(), self.key)
                for share in shares:
                    stages.read(self.plan, share)
            yield from self._finished_here(shares)

    def _direct(self) -> Iterator[Step]:
        """Like the cache, but each run crosses the link beside the steps of the one before."""

        def length(before: int) -> int:
            most = self.learnt.steps_in(self.plan.gpu_memory * LARGE_RUN_SHARE)
            first = self.learnt.steps_in(_FIRST_DIRECT_BYTES / self.learnt.read_share)
            count, left = min(most, _DIRECT_GROWTH * before or first), self.runs.fair_share(1)
            return left if 4 * left <= 5 * count else count  # no short run at the end

        started = map(self._start_direct, self._runs(self._claim(), length, staged=False))
        current = next(started, None)
        while current:
            (shares, arrivals), current = current, next(started, None)
            for arrival in arrivals:
                arrival.hold_current_stream()
            keep_for_current_stream([share.columns for share in shares])
            steps = self._finished_here(shares)
            for arrival in arrivals:
                arrival.wait()  # so the host never gets far ahead, and sleeps
            yield from steps

    def _start_direct(self, find_run: FindRun) -> tuple[list[Share], list[Mark]]:
        arrivals, first = [], self.plan.read_to[0]
        with torch.inference_mode(False), aside(first):
            shares = stages.shared_out(self.plan, find_run(), self.key)
            for share in shares:
                with nullcontext() if share.to.device == first else aside(share.to.device):
                    stages.read(self.plan, share)
                    arrivals.append(Mark(share.to.device))
        return shares, arrivals

    def _finished_here(self, shares: list[Share]) -> Iterator[Step]:
        made_on = current_streams(self.plan.read_to)
        with torch.inference_mode(False):
            for share in shares:
                stages.transform(self.plan, share)
            steps = stages.cut_into_steps(shares)
        self.learnt.note(shares)
        return stages.handed_over(self.plan, shares, steps, made_on)

    def _claim(self) -> Callable[[int], FindRun | None]:
        """With a full shuffle or a mixture, indices are tensors that the device works out."""
        runs, source, (device, *others) = self.runs, self.plan.source.simplest(), self.plan.read_to
        if others or not isinstance(runs, ScheduledRuns) or not source.takes_tensors:
            return runs.next
        rows = [each.view.rows for each in shards_in(source)]
        if sum(x.nbytes for x in rows if x is not None) > self.plan.gpu_memory * LARGE_RUN_SHARE:
            return runs.next  # the direct route would keep them on the GPU
        if runs.schedule.costs or (len(rows) > 1 and not can_gather(device)):
            return runs.next
        order, ranks = runs.schedule.order, runs.schedule.division.ranks
        if isinstance(order, Mixed):
            return partial(runs.next_by, partial(mixed, order, device, ranks))
        if isinstance(order, Permutation) and order.size == len(source):
            return partial(runs.next_by, partial(shuffled, order, device, ranks))
        return runs.next
