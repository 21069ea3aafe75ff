"""Find the cells in a piece of text.

This is NumPy rather than pyarrow's CSV reader, which is slow on thousands of columns, fixes types
on its first block, and cannot tell a cell's line. NumPy also leaves the GIL to the other threads.
"""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np

from shardload._sources.table.cells import Cells

LF, CR, SPACE, TAB = b"\n\r \t"
_NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class Dialect:
    delimiter: bytes = b","  # a space stands for any run of blanks, and b"" for a single column
    quote: bytes = b'"'
    escape: bytes = b""  # before a quote inside quotes, where that is not doubled


@dataclass(frozen=True)
class Quoted:
    """Where a text's quoted cells are."""

    inside: np.ndarray | None  # a mask, from each opening quote to just before its closing one
    escapes: np.ndarray  # positions of the bytes that only escape
    unclosed: int | None = None  # a cell that the text ends in
    broken: int | None = None  # the first cell that starts with a quote but does not end with one


@dataclass(frozen=True)
class Records:
    """Record r has the cells from `firsts[r]` to `firsts[r + 1]`, without quotes and blanks."""

    text: bytes
    cells: Cells
    firsts: np.ndarray
    offsets: np.ndarray  # where each record starts in `text`, and where the last ends
    quoted: Quoted
    multiline: np.ndarray  # positions of line ends inside quotes

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def row(self, record: int) -> list[str]:
        return self.cells[self.firsts[record] : self.firsts[record + 1]].texts()

    def raw(self, record: int) -> str:
        line = self.text[self.offsets[record] : self.offsets[record + 1]]
        return line.decode(errors="replace").strip("\r\n")

    def widths(self) -> np.ndarray:
        return np.diff(self.firsts)

    def used(self) -> np.ndarray:
        """Each record's width without its empty cells at the end."""
        last = self.firsts[1:] - 1
        if (self.cells.ends[last] > self.cells.starts[last]).all():
            return self.widths()
        filled = np.append(-1, np.flatnonzero(self.cells.ends > self.cells.starts))
        last = filled[np.searchsorted(filled, last, side="right") - 1]
        return np.maximum(last + 1 - self.firsts[:-1], 0)


def line_ends(text: bytes) -> np.ndarray:
    """A mask of each LF, and of each CR that no LF follows."""
    data = np.frombuffer(text, np.uint8)
    ends = data == LF
    if b"\r" in text:
        lone = data == CR
        lone[:-1] &= ~ends[1:]
        ends |= lone
    return ends


def count_lines(text: bytes) -> int:
    return int(np.count_nonzero(line_ends(text)))


def last_record_end(text: bytes, dialect: Dialect) -> int:
    """Where the last whole record ends, in text that starts with a record; 0 if none does."""
    quoted = find_quoted(text, dialect)
    stop = len(text) - text.endswith(b"\r") if quoted.unclosed is None else quoted.unclosed
    while True:
        end = text.rfind(b"\n", 0, stop)
        end = max(end, text.rfind(b"\r", end + 1, stop))
        if end < 0 or quoted.inside is None or not quoted.inside[end]:
            return end + 1
        stop = end - int(quoted.inside[end::-1].argmin() or end)


def scan(text: bytes, dialect: Dialect) -> Records:
    if not text.endswith((b"\n", b"\r")):
        text += b"\n"
    data, quoted = np.frombuffer(text, np.uint8), find_quoted(text, dialect)
    marks = breaks = line_ends(text)
    if dialect.delimiter == b" ":
        blank = (data == SPACE) | (data == TAB)
        marks = breaks.copy()
        marks[1:] |= blank[1:] & ~(blank | breaks)[:-1]
    elif dialect.delimiter:
        marks = breaks | (data == dialect.delimiter[0])
    multiline = _NONE
    if quoted.inside is not None:
        multiline, marks = np.flatnonzero(breaks & quoted.inside), marks > quoted.inside
    ends = np.flatnonzero(marks)
    lasts = np.flatnonzero(breaks.take(ends))
    firsts, offsets = np.append(0, lasts + 1), np.append(0, ends[lasts] + 1)
    ends = ends.astype(np.int32)
    starts = np.empty_like(ends)
    starts[0] = 0
    np.add(ends[:-1], 1, out=starts[1:])
    if b"\r" in text:
        ends[lasts] -= (ends[lasts] > starts[lasts]) & (data[ends[lasts] - 1] == CR)
    if b" " in text or (dialect.delimiter != b"\t" and b"\t" in text):
        _trim(data, marks, starts, ends)
    if quoted.inside is not None:
        wrapped = quoted.inside.take(starts)
        starts += wrapped
        ends -= wrapped
    if len(quoted.escapes):
        data = np.delete(data, quoted.escapes)
        for bounds in (starts, ends):
            passed = np.searchsorted(bounds, quoted.escapes, side="right")
            bounds -= np.cumsum(np.bincount(passed, minlength=len(bounds) + 1)[:-1], dtype=np.int32)
    return Records(text, Cells(data, starts, ends), firsts, offsets, quoted, multiline)


def _trim(data: np.ndarray, marks: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
    blank = (data == SPACE) | (data == TAB)
    blanks, borders = _bits(blank), _bits(marks) | _bits(data == CR)
    if not ((blanks & _next(borders, 1)) | (_next(blanks) & borders)).any():
        return
    for bounds, step, look in ((starts, 1, 0), (ends, -1, -1)):
        some = np.flatnonzero(blank.take(bounds + look if look else bounds))
        some = some[starts[some] < ends[some]]
        bounds[some] += step  # one blank is usual; only for more are the others searched
        some = some[blank[bounds[some] + look] & (starts[some] < ends[some])]
        if len(some):
            solid = np.concatenate([[-1], np.flatnonzero(~blank), [len(data)]])
            found = solid[np.searchsorted(solid, bounds[some]) + look] - look
            bounds[some] = np.clip(found, starts[some], ends[some])


def find_quoted(text: bytes, dialect: Dialect) -> Quoted:
    """A quote counts only round a whole cell, so that 5" and O'Brien are plain text."""
    if not dialect.quote or dialect.quote not in text:
        return Quoted(None, _NONE)
    if dialect.escape and dialect.escape in text:
        return _find_one_by_one(text, dialect)
    data = np.frombuffer(text, np.uint8)
    quotes = _bits(data == dialect.quote[0])
    inside, border = _odd_so_far(quotes), quotes.copy()
    for sign in dialect.delimiter + b"\n" + b"\r" * (b"\r" in text):
        border |= _bits(data == sign)
    border[-1] |= np.uint64(1 << len(text) % 64)  # the end of the text
    opens, closes = quotes & inside, quotes & ~inside
    if (opens & ~_next(border, 1)).any() or (_next(closes) & ~border).any():
        return _find_one_by_one(text, dialect)
    doubled, mask, unclosed = opens & _next(closes), _mask(inside, len(text)), None
    escapes = np.flatnonzero(_mask(doubled, len(text))) - 1 if doubled.any() else _NONE
    if mask[-1]:
        unclosed = int(np.flatnonzero(_mask(opens & ~doubled, len(text)))[-1])
        mask[unclosed:], escapes = False, escapes[escapes < unclosed]
    return Quoted(mask, escapes, unclosed)


def _bits(mask: np.ndarray) -> np.ndarray:
    """A mask in words of 64 bits, with at least one bit to spare."""
    words = np.zeros(len(mask) // 64 + 1, "<u8")
    words.view(np.uint8)[: -(-len(mask) // 8)] = np.packbits(mask, bitorder="little")
    return words


def _mask(words: np.ndarray, count: int) -> np.ndarray:
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").view(bool)


def _next(words: np.ndarray, first: int = 0) -> np.ndarray:
    """Each bit moved to the next position."""
    return (words << 1) | np.append(np.uint64(first), words[:-1] >> 63)


def _odd_so_far(words: np.ndarray) -> np.ndarray:
    for shift in (1, 2, 4, 8, 16, 32):
        words = words ^ (words << shift)
    words[1:] ^= -np.bitwise_xor.accumulate(words >> 63)[:-1]
    return words


def _find_one_by_one(text: bytes, dialect: Dialect) -> Quoted:
    cell, escaped, blanks = _patterns(dialect)
    borders = dialect.delimiter + (b"\t\r\n" if dialect.delimiter == b" " else b"\r\n")
    quotes, escapes, unclosed, broken = np.zeros(len(text), bool), [], None, None
    start = text.find(dialect.quote)
    while start >= 0:
        before, end = start, start + 1
        while before and text[before - 1] in blanks:
            before -= 1
        if not before or text[before - 1] in borders:
            if not (found := cell.match(text, start)):
                broken = start if broken is None else broken
            elif found[2] is None:
                unclosed = start
                break
            else:
                end = found.end()
                quotes[start] = quotes[found.end(1)] = True
                escapes += [m.start() for m in escaped.finditer(text, start + 1, found.end(1))]
        start = text.find(dialect.quote, end)
    inside_quotes = _mask(_odd_so_far(_bits(quotes)), len(text))
    return Quoted(inside_quotes, np.array(escapes, np.int64), unclosed, broken)


@cache
def _patterns(dialect: Dialect) -> tuple[re.Pattern[bytes], re.Pattern[bytes], bytes]:
    blanks = {b" ": b"", b"\t": b" "}.get(dialect.delimiter, b" \t")
    borders = re.escape(b" \t" if dialect.delimiter == b" " else dialect.delimiter)
    quote, escape = re.escape(dialect.quote), re.escape(dialect.escape)
    escaped = quote * 2 + (b"|%s[%s%s]" % (escape, quote, escape) if escape else b"")
    inside = b"(?:[^%s%s]++|%s|[^%s])*+" % (quote, escape, escaped, quote)
    padding = b"[%s]*+" % blanks if blanks else b""
    cell = rb"%s(%s)(?:(%s)%s(?=[%s\r\n]|\Z)|\Z)" % (quote, inside, quote, padding, borders)
    return re.compile(cell), re.compile(escaped), blanks
