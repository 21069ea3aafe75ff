"""Where a loader stands: before, during and after a pass."""

from shardload._order.division import Division


class Cursor:
    """`epoch` and `position` count what all ranks together have been handed.

    | after | the cursor is at | the next pass starts at |
    |---|---|---|
    | a pass's last batch | the next epoch's start | the same |
    | some of its batches | just after them | the next epoch's start |
    | a peek: one batch, divided, then dropped | where it was before | the same |
    | `restore` or `set_epoch` | what they say | the same |
    """

    def __init__(self) -> None:
        self.epoch = self.position = 0
        self._interrupted = False
        self._before_peek: tuple[int, int] | None = None
        self._ticket = 0  # only the latest pass moves the cursor

    def upcoming(self) -> tuple[int, int]:
        if self._before_peek:
            return self._before_peek
        return (self.epoch + 1, 0) if self._interrupted else (self.epoch, self.position)

    def restore(self, epoch: int, position: int) -> None:
        self.epoch, self.position = epoch, position
        self._interrupted, self._before_peek = False, None
        self._ticket += 1

    def set_epoch(self, epoch: int) -> None:
        """Naming the epoch that comes next anyway keeps a restored position in it."""
        upcoming, position = self.upcoming()
        self.restore(epoch, position if epoch == upcoming else 0)

    def begin(self) -> int:
        """Move to where the next pass starts; return that pass's ticket."""
        self.restore(*self.upcoming())
        return self._ticket

    def hand_over(self, ticket: int, division: Division, steps: int) -> None:
        """The pass is about to have delivered this many steps."""
        if ticket != self._ticket:
            return
        peeking = steps == 1 and division.ranks > 1
        self._before_peek = (self.epoch, self.position) if peeking else None
        self._interrupted = steps < division.steps
        if self._interrupted:
            self.position = division.start + division.dealt_before(steps)
        else:
            self.epoch, self.position = self.epoch + 1, 0

    def exhaust(self, ticket: int, division: Division) -> None:
        """The pass was asked for more than it had, so it was no peek."""
        if ticket == self._ticket:
            self.restore(self.epoch + (division.steps == 0), 0)

    def drop(self, ticket: int) -> None:
        if ticket == self._ticket and self._before_peek:
            self.restore(*self._before_peek)
