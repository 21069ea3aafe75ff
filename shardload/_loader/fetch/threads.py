"""Fetching from a source that we read: how long each run is, and which thread takes it where."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from shardload._base.threads import in_turn, pause
from shardload._device.kernels.gather import can_gather
from shardload._device.kernels.shuffle import mixed, shuffled
from shardload._device.laps import Laps
from shardload._device.streams import Mark, current_streams, keep_for_current_stream, on_side_stream
from shardload._loader.fetch import in_loop, stages
from shardload._loader.fetch.base import Fetched
from shardload._loader.fetch.budget import LARGE_RUN_SHARE, Task, finish, in_threads
from shardload._loader.fetch.plan import Plan, make_plan
from shardload._loader.fetch.routes import choose_route, refused, with_residents
from shardload._loader.fetch.stages import Share, Step
from shardload._loader.request import Request
from shardload._loader.runs import PassOrder, Runs, ScheduledRuns
from shardload._order.mixing import Mixed
from shardload._order.permutation import Permutation
from shardload._order.schedule import Run
from shardload._views.added import Added
from shardload._views.foreign import Tensors
from shardload._views.shards import Shards, shards_read
from shardload._views.source import Source, views_in
from shardload.transforms._pipeline import Pipeline

_MAX_STEPS = 2048  # in a run, whose batches are all cut at once
_HEAD_START = 0.02  # seconds for the first batch, before a route is filled beside the pass
_FIRST_DIRECT_BYTES = 1 << 27  # they keep the link busy while the host starts the next run
_GROWTH = 16  # from run to run, where each costs the host the same, however short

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


class ThreadFetcher:
    """It plans each pass, and keeps a route that holds something for as long as that fits."""

    collates = False

    def __init__(self, request: Request) -> None:
        self._request, self._learnt = request, Learnt()
        self._kept: Plan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kept": None}

    def fetch(
        self,
        source: Source,
        order: PassOrder,
        transforms: Pipeline,
        key: int,
        devices: list[torch.device],
        laps: Laps,
    ) -> Fetched:
        runs = order.runs(len(source), len(devices))
        plan = self._next_plan(source, transforms, self._request.places(devices))
        here = in_loop.suits(plan, self._request, devices)
        return Reading(plan, runs, key, self._learnt, laps, here).steps()

    def preview(self, source: Source, transforms: Pipeline, devices: list[torch.device]) -> Plan:
        """The next pass's plan, as far as that is known without taking any memory."""
        request, read_to = self._request, self._request.places(devices)
        if kept := self._kept_for(source, read_to):
            return make_plan(request, kept.source, transforms, read_to, kept.route)
        route = choose_route(request, source, read_to)
        return make_plan(request, source, transforms, read_to, route)

    def _next_plan(self, source: Source, transforms: Pipeline, read_to: list[torch.device]) -> Plan:
        request = self._request
        if kept := self._kept_for(source, read_to):
            if kept.route.unfilled or kept.route.refusal:  # threads are needed, so count them anew
                return make_plan(request, kept.source, transforms, read_to, kept.route)
            return kept
        if self._kept and self._kept.route.name == "cache":
            self._kept = None  # to make room; locked shards stay, as the new route may share them
        route = with_residents(choose_route(request, source, read_to), request, source, read_to)
        plan = make_plan(request, source, transforms, read_to, route)
        self._kept, self._learnt.finished_a_pass = plan if route.residents else None, False
        return plan

    def _kept_for(self, source: Source, read_to: list[torch.device]) -> Plan | None:
        kept = self._kept
        fits = kept and kept.read_to == read_to and _same_samples(kept.source, source)
        return kept if fits else None


@dataclass
class Reading:
    """One pass."""

    plan: Plan
    runs: Runs
    key: int  # of the transforms' draws
    learnt: Learnt
    laps: Laps
    in_loop: bool  # whether the loop's thread reads, as long as the rows are in RAM
    _ended: bool = False
    _turn: threading.Lock = field(default_factory=threading.Lock)

    def steps(self) -> Fetched:
        """Threads stage rows until the route is ready, and again if it is given up."""
        plan, readers = self.plan, self.plan.readers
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
            elif self.in_loop:
                yield from self._in_loop()
            else:
                yield from self._from_cache() if plan.route.name == "cache" else self._direct()
        self.learnt.finished_a_pass = True

    @property
    def _growth(self) -> int:
        """A sampler may learn from the loop, so it is not drawn far ahead at first."""
        return _GROWTH if isinstance(self.runs, ScheduledRuns) else 4

    def _needs_threads(self) -> bool:
        if self.in_loop:  # only threads can wait for the disk while the loop trains
            return any(x.wants_notice if self.runs.ahead else x.is_cold for x in self.plan.readers)
        residents = self.plan.route.residents
        if not residents or self.plan.work != "dense":
            return True
        return not all(
            (each := residents.get((device, leaf))) and each.ready
            for device in self.plan.read_to
            for leaf in self.plan.reached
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

    def _staged(self, background: list[Task]) -> Fetched:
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
            if self.plan.work == "jpegs":  # the threads share one GPU, and so need no fair shares
                return min(most, self._growth * before or 1)
            share = max(self.runs.fair_share(budget.threads), most // 4 * (budget.cores_each > 1))
            return min(most, 4 * before or 1, share)

        def claim(steps: int) -> FindRun | None:
            # Freeing a tensor hands over the GIL. That is cheap until a thread has this new run.
            taken.clear()
            return self.runs.next(steps)

        taken: list[Any] = []  # the only hold on the loop's run; claims come in the loop's thread
        runs = self._runs(claim, length, staged=True)
        with closing(in_threads(self._prepare, runs, budget, background, first)) as prepared:
            for run in prepared:
                taken[:] = run
                del run
                yield from stages.to_the_loop(self.plan, *taken)

    def _prepare(self, find_run: FindRun) -> tuple[list[Share], list[Step]]:
        """In a thread. What it returns is complete."""
        with in_turn(self._turn if self.plan.budget.by_turns else None):
            run, source = find_run(), self.plan.source
            if self.runs.ahead and any(reader.wants_notice for reader in self.plan.readers):
                for leaf, _, indices in source.locate(self.runs.ahead(run.positions)):
                    if isinstance(leaf, Shards):
                        leaf.ask_ahead(indices)
            left = shares = stages.dealt(self.plan, run, self.key)
            while left:
                with ExitStack() as under_way:  # all GPUs work before any is waited for
                    for share in left:
                        under_way.enter_context(share.to.on_side_stream())
                        stages.read(self.plan, share, self.laps)
                        stages.transform(self.plan, share, self.laps)
                left = [share for share in left if share.to.must_repeat()]
            self.learnt.note(shares)
            return shares, stages.cut_into_steps(shares)

    def _in_loop(self) -> Fetched:
        def length(before: int) -> int:
            return min(most, self._growth * before or 1, _MAX_STEPS)

        most = 1
        for find_run in self._runs(self.runs.next, length, False):
            most = in_loop.most_steps(self.plan, run := find_run())
            yield from in_loop.steps_of(self.plan, run, self.laps)

    def _from_cache(self) -> Fetched:
        """A run is a few kernels on the caller's stream. Threads would only add their hand-offs."""
        size = self.plan.gpu_memory * LARGE_RUN_SHARE
        for find_run in self._runs(self._claim(), lambda _: self.learnt.steps_in(size), False):
            with torch.inference_mode(False):  # the run may outlast the caller's block
                shares = stages.dealt(self.plan, find_run(), self.key)
                for share in shares:
                    stages.read(self.plan, share, self.laps)
            yield from self._finished_here(shares)

    def _direct(self) -> Fetched:
        """Like the cache, but each run crosses the link beside the steps of the one before."""

        def length(before: int) -> int:
            most = self.learnt.steps_in(self.plan.gpu_memory * LARGE_RUN_SHARE)
            first = self.learnt.steps_in(_FIRST_DIRECT_BYTES / self.learnt.read_share)
            count, left = min(most, self._growth * before or first), self.runs.fair_share(1)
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
        with torch.inference_mode(False), on_side_stream(first):
            shares = stages.dealt(self.plan, find_run(), self.key)
            for share in shares:
                with nullcontext() if share.to.device == first else on_side_stream(share.to.device):
                    stages.read(self.plan, share, self.laps)
                    arrivals.append(Mark(share.to.device))
        return shares, arrivals

    def _finished_here(self, shares: list[Share]) -> Fetched:
        made_on = current_streams(self.plan.read_to)
        with torch.inference_mode(False):
            for share in shares:
                stages.transform(self.plan, share, self.laps)
            steps = stages.cut_into_steps(shares)
        self.learnt.note(shares)
        return stages.to_the_loop(self.plan, shares, steps, made_on)

    def _claim(self) -> Callable[[int], FindRun | None]:
        """With a full shuffle or a mixture, indices are tensors that the device works out."""
        runs, source, (device, *others) = self.runs, self.plan.source.simplest(), self.plan.read_to
        if others or not isinstance(runs, ScheduledRuns) or not source.takes_tensors:
            return runs.next
        rows = [each.view.rows for each in shards_read(source)]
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


def _same_samples(one: Source, other: Source) -> bool:
    """A `Tensors` is known only by some of its rows, so it must have the very same tensors."""
    return one is other or (
        (one.identity, one.parts, _tensor_ids(one))
        == (other.identity, other.parts, _tensor_ids(other))
    )


def _tensor_ids(source: Source) -> list[int]:
    """Added fields are no part of an identity either."""
    tensors = [t for leaf in source.leaves() if isinstance(leaf, Tensors) for t in leaf.tensors]
    return [*map(id, [*tensors, *(x for x in views_in(source) if isinstance(x, Added))])]
