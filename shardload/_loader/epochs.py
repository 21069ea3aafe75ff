"""One epoch after another: each pass's schedule, and the state that resumes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch

from shardload._base.errors import UsageError, warn, whole_number
from shardload._loader import mixtures
from shardload._loader.agreement import Draw, Meeting, Team, Terms
from shardload._loader.ordering import Ordering, costs_for, warn_if_scattered
from shardload._loader.peers import find_peers
from shardload._loader.ranks import Ranks, find_ranks, reason_to_expect_ranks, world
from shardload._order.buckets import StepBounds
from shardload._order.division import Division
from shardload._order.mixing import Carried
from shardload._order.schedule import Cursor, Schedule, Ticket
from shardload._order.shuffles import ORDER_VERSION
from shardload._views.adapter import source_of
from shardload._views.shards import only_shards, shards_in

T = TypeVar("T")
_MORE_LOOKS = 2  # that one rank may have taken than the others
_LOOKS_SECONDS = 5  # for the others to look too; if they do not, the epoch merely goes on


@dataclass
class Pass:
    """One rank's way through one epoch."""

    seed: int
    ticket: Ticket
    schedule: Schedule
    meeting: Meeting | None
    delivered: int = 0  # steps
    rival: Schedule | None = None  # of another pass, which the loop's outputs may as well be from


@dataclass(eq=False)
class Epochs:
    """The arguments are those of `RankBatchSampler`, which is this class's public face."""

    dataset: Sized
    batch_size: int
    shuffle: bool | str
    drop_last: bool
    seed: int | None
    weights: Any
    num_samples: int | None
    balance: Any
    given_ranks: tuple[int | None, int | None]
    group: Any
    bucket: Any = None
    #: Set by the loader: its generator's draw, and whether its steps take random numbers.
    generated: int | None = None
    draws: bool = False
    #: Set by the integrations.
    by_trainer: bool = False
    seeded_by_trainer: bool = False
    consecutive: bool = False  # as in `Schedule`, where the order is not shuffled
    on_follow: Callable[[int], None] | None = None
    followed: int | None = None  # the epoch that a trainer is in, by its own count
    _cursor: Cursor = field(default_factory=Cursor)
    _draw: Draw | None = None
    _running_seed: int = 0  # of the latest pass
    _loop_lags: Callable[[], bool] | None = None  # behind torch's workers, in that pass
    _begun: bool = False
    _restored_on: str = ""  # the data's identity
    _unfinished: dict[int, Ordering] = field(default_factory=dict)  # by the restored epoch
    #: By epoch: what its latest pass went on from, and that pass's steps.
    _layouts: dict[int, tuple[StepBounds, Division | None]] = field(default_factory=dict)
    _carried: Sequence[Carried] = ()  # by the parts of a mixture, from a state
    _looked_for_ranks: bool = False
    _before_peeks: Cursor | None = None  # while every pass has been one batch, undivided

    def __post_init__(self) -> None:
        self.source = source_of(self.dataset)
        self._fit_to_source()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "on_follow": None, "_loop_lags": None}

    def ranks(self) -> Ranks:
        find_peers()  # so that a rank which waits for this one can see it
        return find_ranks(*self.given_ranks, self.group)

    def offer_seed(self) -> None:
        """Once it is known to be needed."""
        if (team := self._team()) and self.seed is None and self._is_seeded() and not self._draw:
            team.offer_seed(self._reading(), self._own_draw())

    def choose_seed(self, seed: int) -> None:
        self.seed, self._draw = seed, None

    def divide_as(self, ranks: Ranks) -> None:
        """As a trainer would divide torch's loader. With model parallelism, that is not by all."""
        if self.group is None:
            self.given_ranks = (None, None) if ranks == world() else (ranks.rank, ranks.size)
            self.by_trainer = True

    def division(self, known: Ranks | None = None) -> Division:
        if len(self.dataset) != self._size:
            self._follow_dataset()
        ranks = (known or self.ranks()).size
        if ranks == 1 and not self._looked_for_ranks and self._follows_the_job():
            self._looked_for_ranks = True
            if reason := reason_to_expect_ranks():
                warn(reason)
        return Division(
            self._order.length, self.batch_size, ranks, self.drop_last, spread=ranks > 1
        )

    def upcoming(self) -> Schedule:
        """The next pass's. Looking at it moves nothing."""
        self._forget_peeks()
        return self._schedule(self._current_seed(), *self._cursor.upcoming(), self.ranks())

    def begin(self, devices: int = 1, workers_ahead: Callable[[int], bool] | None = None) -> Pass:
        self._follow_dataset()
        self._forget_peeks()
        ranks, team, cursor = self.ranks(), self._team(), self._cursor
        shared = ranks.size > 1 or team is not None
        if not shared and self._before_peeks is None:
            self._before_peeks = copy(cursor)
        if not self._begun:
            self._begun = True
            warn_if_scattered(self.source, self.shuffle)
        seed = self._running_seed = self._current_seed(ranks)
        again = None
        if team and (left := cursor.unfinished) and (self._order.varies or left.position):
            terms = self._terms(seed, left.epoch, left.position)
            again = None if team.all_go_on("pass", terms) else left
        elif team and len(team.ranks) == world().size:
            self._end_epoch_of_looks(team, seed, self.division(ranks).steps)
        ticket = cursor.begin(shared, again)
        if not ticket.position:
            self._unfinished.pop(ticket.epoch, None)
        elif self.source.identity != self._restored_on:
            raise UsageError(
                "The data set has changed since the state was loaded, so the rest of this epoch"
                " would repeat or miss samples. Change it before load_state_dict."
            )
        schedule = self._schedule(seed, ticket.epoch, ticket.position, ranks, devices)
        layout = self._layout_for(ticket.epoch, schedule.division)
        if ticket.epoch - 3 not in cursor.epochs:  # a peek may still fall back to a later one
            self._layouts.pop(ticket.epoch - 3, None)
        self._layouts[ticket.epoch] = layout, schedule.division
        # Each look starts a step later. Where a seed or other ranks fix the order, one is free.
        free = not (self._draw and team and len(team.ranks) == world().size)
        if self._order.varies and (lead := cursor.looks - free) > 0 and schedule.steps:
            schedule = replace(schedule, lead=lead % schedule.steps)
        meeting, self._loop_lags = None, workers_ahead and partial(workers_ahead, schedule.steps)
        if team:
            terms = self._terms(seed, ticket.epoch, ticket.position)
            # To torch's workers, a look at a small data set is a whole pass.
            waits = not workers_ahead
            meeting = Meeting(team, self._subject(), terms, schedule.steps, self._draw, waits)
        return Pass(seed, ticket, schedule, meeting)

    def _end_epoch_of_looks(self, team: Team, seed: int, steps: int) -> None:
        """Once all ranks' looks have gone round it, or they would get those batches for ever."""
        cursor, varies = self._cursor, self._order.varies or self.draws
        due = 0 < steps <= cursor.looks and cursor.looks % steps <= _MORE_LOOKS
        if due and varies and cursor.is_between_epochs:
            terms = self._terms(seed, cursor.earliest, 0)
            if team.all_go_on("looks", terms, seconds=_LOOKS_SECONDS):
                cursor.restore(cursor.earliest + 1, 0)

    def counted(self, current: Pass, batches: Iterable[T]) -> Iterator[T]:
        """Move the cursor as each of the pass's batches is handed over."""
        cursor, schedule, meeting, due = self._cursor, current.schedule, current.meeting, 1
        try:
            for batch in batches:
                current.delivered += 1
                cursor.hand_over(current.ticket, schedule, current.delivered)
                yield batch
                if current.delivered == due:  # and asked for more, so no look
                    self._before_peeks, due = None, meeting.go_on(due) if meeting else 0
            if meeting:
                meeting.end()
            cursor.exhaust(current.ticket)
        finally:
            cursor.drop(current.ticket)

    def set_epoch(self, epoch: int) -> None:
        self._forget_peeks()
        self._before_peeks = None
        self._cursor.set_epoch(whole_number(epoch, "epoch", least=0))
        self._loop_lags = None

    def follow_epoch(self, count: int) -> None:
        """A trainer's count. It may have cycled the loader, or start anew with every call, and its
        transforms' draws must not repeat for that."""
        if self.on_follow:
            self.on_follow(count)
        self._forget_peeks()
        epoch, position, _ = self._cursor.place
        if self.followed not in (None, count):  # its last epoch has ended any pass
            self._cursor.restore(epoch := epoch + bool(position), 0)
        self.set_epoch(count if self.followed is None else max(count, epoch))
        self.followed = count

    def state(self) -> dict[str, Any]:
        self._forget_peeks()
        place = self._cursor.place
        if self._loop_lags and (place.interrupted or self._loop_lags()):
            raise UsageError(
                "torch's DataLoader has workers, which take batches from this sampler ahead of"
                " your loop, so a state from the middle of a pass would skip samples. Use"
                " shardload.DataLoader(..., batch_sampler=sampler), or num_workers=0."
            )
        if not place.position:  # otherwise it counts samples of the data as that pass found it
            self._follow_dataset()
        seed = self._running_seed if place.interrupted else self._current_seed()
        moving = {"seed": seed, "epoch": place.epoch, "position": place.position}
        if layout := self._layout(place.epoch, place.position):
            moving |= layout.state()
        moving |= mixtures.state_of(self.source, self._of_parts())
        old = self._unfinished.get(place.epoch) if place.position else None
        return {**self.fixed_state(), **(old.state() if old else {}), **moving}

    def fixed_state(self) -> dict[str, Any]:
        """The part that must be equal for two orders to be the same."""
        return {
            "order_version": ORDER_VERSION,
            "data": self.source.identity,
            "shuffle": self._order.description,
            "samples": self._order.length,
        }

    def _reading(self) -> Terms:
        """By this, the ranks know a loader for the same."""
        return {
            "size": self._size,
            "data": self.source.identity if only_shards(self.source) else "",
            "length": self._order.length,
            "batch_size": int(self.batch_size),
            "drop_last": bool(self.drop_last),
            "shuffle": self._order.description,
        }

    def _terms(self, seed: int, epoch: int, position: int) -> Terms:
        """And by this, a pass. A trainer does not ask whether the ranks' tensors are equal."""
        compared = self.source.readable and not self.by_trainer
        return self._reading() | {
            "values": self.source.identity if compared else "",
            "position": position,
            "seed": seed if self._order.is_random else 0,
            "epoch": epoch if self._order.varies else 0,
        }

    def _subject(self) -> str:
        """Shards by their split and fields, since machines may keep them in different folders."""
        names = {type(leaf).__name__ for leaf in self.source.leaves()}
        names |= {f"{x.reader.name} {x.reader.schema.default}" for x in shards_in(self.source)}
        return " ".join(sorted(names))

    def restore(self, state: Mapping[str, Any]) -> None:
        self._follow_dataset()
        fixed = self.fixed_state()
        if not isinstance(state, Mapping) or not {*fixed, "seed", "epoch", "position"} <= {*state}:
            raise UsageError("This is no state from the state_dict() of a shardload loader.")
        numbers = {k: whole_number(state[k], f"The state's {k}", 0) for k in ("epoch", "position")}
        state, old, carried = {**state, **numbers}, None, list[Carried]()
        if state["data"] != fixed["data"]:
            old = self._order.before_append(self.source, state["data"])
            fixed |= old.state() if old else {}
        if state["data"] == fixed["data"]:
            state, carried = mixtures.taken_over(state, old or self._order)
        for key, remedy in (
            ("order_version", "Upgrade shardload."),
            ("data", "It is from other data: open the same data set, split and subset."),
            ("shuffle", "Use the same shuffle=, weights= and bucket=; blocks differ for a URL."),
            ("samples", "Use the same num_samples=."),
        ):
            if state[key] != fixed[key]:
                raise UsageError(
                    f"The state has {key}={state[key]!r}, and this loader has {fixed[key]!r}."
                    f" {remedy} To start the epoch afresh instead, call set_epoch."
                )
        epoch, position = state["epoch"], state["position"]
        if position > fixed["samples"]:
            raise UsageError(f"The state's position {position:,} lies beyond the epoch's end.")
        if position and self._order.has_layout:
            self._layouts = {epoch: (StepBounds.from_state(state), None)}
        self.choose_seed(whole_number(state["seed"], "The state's seed", least=None))
        self._cursor.restore(epoch, position)
        self._before_peeks, self._loop_lags, self.followed = None, None, None
        self._restored_on, self._carried = self.source.identity, carried
        self._unfinished = {epoch: old} if old else {}

    def go_to_step(self, step: int) -> None:
        """As if the epoch had come so far with these ranks and this batch size."""
        division = self.division()
        position = min(division.dealt_before(step), division.length)
        self.restore({**self.state(), **StepBounds.fresh(division).state(), "position": position})

    def _follows_the_job(self) -> bool:
        return self.given_ranks == (None, None) and self.group is None

    def _team(self) -> Team | None:
        """None unless there is a live group, and the data is divided by it."""
        if self.given_ranks == (None, None):
            return Team.find(self.group)
        return Team.find(None, known=False) if self.by_trainer else None

    def _is_seeded(self) -> bool:
        return self._order.is_random or self.draws

    def _forget_peeks(self) -> None:
        """Alone, a peek counts as a pass. If other ranks turn up, they have not seen it."""
        if self._before_peeks is not None and self.ranks().size > 1:
            self._cursor, self._before_peeks = self._before_peeks, None

    def _schedule(
        self, seed: int, epoch: int, position: int, ranks: Ranks, devices: int = 1
    ) -> Schedule:
        division = self.division(ranks)
        ordering = self._unfinished.get(epoch, self._order) if position else self._order
        spread = division.ranks * devices > 1
        division = replace(division, length=ordering.length, start=position, spread=spread)
        order, ahead, parts, _ = ordering.orders(
            seed, epoch, division, self._layout_for(epoch, division), self._of_parts()
        )
        schedule = Schedule(order, division, ranks.rank, devices, self._costs, ahead, parts)
        consecutive = self.consecutive and ranks.size > 1 and not ordering.varies
        return replace(schedule, consecutive=consecutive)

    def _of_parts(self) -> Sequence[Carried]:
        return self._carried or mixtures.unchanged(self.source)

    def _layout_for(self, epoch: int, division: Division) -> StepBounds:
        return self._layout(epoch, division.start) or StepBounds.fresh(division)

    def _layout(self, epoch: int, position: int) -> StepBounds | None:
        """What the positions before this one were laid out by, if that matters."""
        if not (position and self._order.has_layout):
            return None
        layout, division = self._layouts[epoch]
        return layout.at(position, division) if division else layout

    def _follow_dataset(self) -> None:
        """Torch's samplers follow a data set that changes between epochs, so this one does."""
        before, self.source = self.source, source_of(self.dataset)
        # Other data has no say in the order, and may be slow to identify.
        if len(self.source) != self._size or (
            only_shards(self.source) and self.source.identity != before.identity
        ):
            self._fit_to_source()

    def _fit_to_source(self) -> None:
        arguments = self.shuffle, self.weights, self.num_samples, self.bucket
        self._order = Ordering(self.source, *arguments)
        self._costs = costs_for(self.source, self.balance)
        self._size = len(self.source)

    def _current_seed(self, known: Ranks | None = None) -> int:
        if self.seed is not None:
            return self.seed
        if self._draw and self._draw.shared is not None:
            return self._draw.shared
        if team := self._team():
            return team.take_seed(self._reading(), self._own_draw()) if self._is_seeded() else 0
        if self.generated is None and (known or self.ranks()).size > 1:
            return 0  # the ranks' global generators may differ, and there is no way to ask
        return self._own_draw().own

    def _own_draw(self) -> Draw:
        if self._draw is None:
            self._draw = Draw(draw_seed(None) if self.generated is None else self.generated)
        return self._draw


def draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(1 << 53, (), generator=generator, device=device))  # exact in any JSON
