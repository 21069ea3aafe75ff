"""Where a file's table starts, and what its columns are called."""

import codecs
import re
import unicodedata
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from shardload._errors import UsageError
from shardload._sources.delimited import dialect as dialects
from shardload._sources.delimited.scan import (
    Dialect,
    Records,
    count_lines,
    last_record_end,
    line_ends,
    scan,
)
from shardload._sources.delimited.stream import Text
from shardload._sources.options import Options, count
from shardload._sources.table.spelling import BOOLEANS, Reading, is_marker, unit_of, value_of
from shardload._sources.table.tally import shown
from shardload._text import plural

MAX_LINE_BYTES = 64_000_000
_HEAD_BYTES, _HEAD_LINES, _MOST_TITLES = 1 << 16, 8, 200


@dataclass(frozen=True)
class Shape:
    """What a task needs to turn a file's text into rows."""

    path: Path
    dialect: Dialect
    width: int
    usual_width: int  # with empty cells at the end
    comment: bytes
    comment_asked: bool  # if not, only lines of another width are comments


@dataclass
class Layout:
    text: Text
    shape: Shape
    names: list[str]
    has_index: bool
    numbered: bool  # whether the first column holds numbers or dates
    offset: int  # of the first row, in the UTF-8 text
    line: int
    said: list[str] = field(default_factory=list)  # parts of the sentence on how it was read
    warnings: list[str] = field(default_factory=list)


def too_long(path: Path, line: int) -> UsageError:
    return UsageError(
        f"{path}, line {line}: the row is longer than the limit of {MAX_LINE_BYTES // 10**6} MB."
        " If a quote there is never closed, correct it or pass --quote none."
    )


def examine(text: Text, options: Options) -> Layout:
    skip = count(options.skip_rows, "--skip-rows")
    head, offset, whole = _head(text, skip or 0)
    line = (skip or 0) + 1
    if announced := dialects.SEP_LINE.match(head):
        head, offset, line = head[announced.end() :], offset + announced.end(), line + 1
    if not head.strip():
        after = " after --skip-rows" if skip else ""
        raise UsageError(
            f"{text.path} is empty{after}; expected a table. Check that it is complete."
        )
    if re.match(
        rb'\s*(\[\s*)?\{\s*"|\s*<(\?xml|!doctype|html)|version https://git-lfs', head, re.I
    ):
        raise UsageError(
            f"{text.path} starts with {shown(head[:40].decode(errors='replace'))}: it is JSON, a web"
            " page or a Git LFS pointer; expected a table. Fetch the data, or save it as CSV."
        )
    lines = head if whole else head[: last_record_end(head, Dialect(b"", b""))]
    dialect = dialects.detect(lines, announced[1] if announced else None, options, text.path)
    if not whole:
        head = head[: last_record_end(head, dialect)] or lines
    return _Top(text, scan(head, dialect), dialect, options, offset, line).layout()


def _head(text: Text, skip: int) -> tuple[bytes, int, bool]:
    """The first lines after those skipped, their offset, and whether they are all."""
    head, offset, lines = bytearray(), 0, 0
    with closing(iter(text)) as blocks:
        for block in blocks:
            if not offset and not head and block.startswith(codecs.BOM_UTF8):
                block, offset = block[3:], 3
            head += block
            lines += count_lines(block)
            while skip and len(ends := np.flatnonzero(line_ends(bytes(head))[:-1])[:skip]):
                del head[: ends[-1] + 1]
                skip, offset, lines = skip - len(ends), offset + ends[-1] + 1, lines - len(ends)
            if len(head) > MAX_LINE_BYTES * (lines + 1):
                raise too_long(text.path, lines + 1)
            # A long preamble of comments must not hide the table.
            enough = lines > _HEAD_LINES and not head[-_HEAD_BYTES:].count(b"\n#") > lines // 8
            if not skip and (enough or (lines > 1 and len(head) > MAX_LINE_BYTES // 8)):
                if len(block) >= _HEAD_BYTES:
                    return bytes(head), int(offset), False
    return b"" if skip else bytes(head), int(offset), True


def kind_of(cell: str) -> str:
    """Whether a cell is "missing", a "value" (number, date or boolean), or a "word"."""
    if is_marker(cell):
        return "missing"
    unit = unit_of(cell)
    readings = [Reading("number", mark, True, unit, True) for mark in ".,"]
    readings += [Reading("date", order=order) for order in ("dmy", "mdy")]
    known = cell.lower() in BOOLEANS or any(value_of(cell, r) is not None for r in readings)
    return "value" if known else "word"


class _Top:
    """The first records of a file."""

    def __init__(
        self,
        text: Text,
        records: Records,
        dialect: Dialect,
        options: Options,
        offset: int,
        line: int,
    ) -> None:
        self.text, self.records, self.dialect, self.options = text, records, dialect, options
        self.offset, self.line = offset, line
        self.asked_comment = dialects.character(options.comment, "--comment")
        self.comment = b"#" if self.asked_comment is None else self.asked_comment
        self.used, self.widths = records.used(), records.widths()
        self.usual, solid = dialects.usual_width(records, self.comment)
        if not len(solid):
            raise UsageError(f"{text.path} has only empty cells. Check that it is complete.")
        if dialect.delimiter == b" ":
            self.widths = self.used
            self.usual = int(np.bincount(self.used[solid]).argmax())
        self.solid = solid.tolist()
        self.regular = solid[self.widths[solid] == self.usual].tolist()
        self.width = int(self.used[self.regular].max())
        self.body = self.regular[max(1, len(self.regular) // 2) :][:20] or self.regular
        #: Some columns, at both ends of a wide table, that mostly hold values.
        self.typed: list[int] = []
        rows = [records.row(record) for record in self.body]
        for column in sorted({*range(self.width)[:50], *range(self.width)[-50:]}):
            kinds = [kind_of(row[column]) for row in rows]
            if kinds.count("value") >= max(1, kinds.count("word")):
                self.typed.append(column)
        self.warnings: list[str] = []

    def layout(self) -> Layout:
        first, rows = self._find_table()
        headers = [r for r in [first, *(s for s in self.solid if s > first)]][:rows]
        start = headers[-1] + 1 if headers else first
        names, has_index = self._names(headers)
        dialect, said = self.dialect, []
        name = dialects.NAMES.get(dialect.delimiter)
        separated = f"{name}s" if name else repr(dialect.delimiter.decode())
        said.append(f"separated by {separated}" if dialect.delimiter else "in one column")
        if dialect.quote not in (b"", b'"') or dialect.escape:
            escaped = " and backslash escapes" if dialect.escape else ""
            said.append(f"with {dialect.quote.decode()} as the quote{escaped}")
        said.append(f"with a header in line {self._line(first)}" if rows else "without a header")
        if titles := self._line(first) - 1:
            said.append(f"skipping {plural(titles, 'line')} above the table (--skip-rows)")
        if self.usual > len(names):
            said.append(f"ignoring {plural(self.usual - len(names), 'empty column')} at the end")
        if self.asked_comment is None and 0 not in self.typed:
            if any(
                self._is_comment(r)
                for r in range(start, len(self.records))[:1000]
                if self.widths[r] == self.usual
            ):
                self.comment = b""
        usual = 0 if dialect.delimiter == b" " else self.usual
        asked = bool(self.asked_comment)
        shape = Shape(self.text.path, dialect, len(names), usual, self.comment, asked)
        offset = self.offset + int(self.records.offsets[start])
        return Layout(
            self.text,
            shape,
            names,
            has_index,
            0 in self.typed,
            offset,
            self._line(start),
            said,
            self.warnings,
        )

    def _line(self, record: int) -> int:
        return self.line + count_lines(self.records.text[: self.records.offsets[record]])

    def _at(self, record: int) -> str:
        return f"line {self._line(record)} ({shown(self.records.raw(record))})"

    def _is_comment(self, record: int) -> bool:
        return bool(self.comment) and self.records.text.startswith(
            self.comment, self.records.offsets[record]
        )

    def _counts(self, record: int) -> tuple[int, int]:
        """The words and the values that a record has where most rows have values."""
        row = self.records.row(record)
        if len(row) == self.width - 1:  # R leaves out the name of its row index
            row.insert(0, "")
        kinds = [kind_of(row[column]) for column in self.typed if column < len(row)]
        return kinds.count("word"), kinds.count("value")

    def _is_sparse(self, record: int) -> bool:
        row = self.records.row(record)
        return 2 * sum(map(bool, row)) <= self.width and bool(row[0] or self.width > 2)

    def _find_table(self) -> tuple[int, int]:
        """The record at which the table starts, and how many records its header has."""
        rows = count(self.options.header_rows, "--header-rows")
        if rows is None and self.options.header is not None:
            rows = int(bool(self.options.header))
        fitting = [
            record
            for record in self.solid[:_MOST_TITLES]
            if self.used[record] >= self.width or self.widths[record] == self.usual
        ] or self.regular
        if self.options.skip_rows is not None or (rows or 0) > 1:
            first = self.solid[0] if self.options.skip_rows is not None else fitting[0]
            return first, int(self._is_header(first)) if rows is None else rows
        first = fitting[0]
        if rows == 0:
            return self._without_header(first), 0
        header = self._header_among(fitting)
        above = int(np.flatnonzero(self.used[:first])[-1]) if self.used[:first].any() else None
        if header is None and above is not None and self._names_columns(above):
            header = above
        if header is None:
            return (first, 1) if rows else (self._without_header(first), 0)
        below = next((record for record in self.solid if record > header), None)
        if rows is None and below is not None and below != self.solid[-1]:
            words, values = self._counts(below)
            if words and not values and len(self.typed) > 1:
                raise UsageError(
                    f"{self.text.path}: both {self._at(header)} and {self._at(below)} look like"
                    " headers. Pass --header-rows 2 to join them, as for a row of units, or"
                    f" --skip-rows {self._line(below) - 1} if only the second names the columns."
                )
        return header, 1

    def _header_among(self, fitting: list[int]) -> int | None:
        """The header, past titles and details that are padded to the table's width."""
        for place, record in enumerate(fitting):
            later = fitting[place + 1 : place + 12]
            if self._is_sparse(record):
                if later and not (self._counts(record)[0] and not any(map(self._is_header, later))):
                    if self._counts(record)[1] > 1:
                        return None
                    continue
            elif self.width <= 3 and self.typed:  # so narrow that "Exported,2024-01-05" fills it
                gaps = [
                    r
                    for r in later
                    if not self.used[r - 1] and self._counts(r) == (len(self.typed), 0)
                ]
                if (
                    gaps
                    and self.records.row(gaps[0]) != self.records.row(record)
                    and gaps[0] < self.body[0]
                ):
                    continue
            return record if self._is_header(record) else None
        return None

    def _names_columns(self, record: int) -> bool:
        """A header that `np.savetxt` wrote as a comment, or one without a name for the index."""
        if self._is_comment(record):
            named = self.used[record] - (
                self.dialect.delimiter == b" " and self.records.row(record)[0] == "#"
            )
            return named == self.width > 1 and not self._counts(record)[1]
        words, values = self._counts(record)
        return self.widths[record] == self.usual - 1 > 1 and words > values

    def _without_header(self, first: int) -> int:
        """Nothing but comments and titles set apart may stand above the first row."""
        above = [r for r in self.solid if r < first]
        if above and (above[-1] == first - 1 or any(self._counts(r)[1] for r in above)):
            raise UsageError(
                f"{self.text.path}, {self._at(above[-1])} has {plural(int(self.widths[above[-1]]), 'value')}, but"
                f" {self._at(first)} has {self.usual}. Correct the one that is wrong, or pass"
                f" --skip-rows {self._line(first) - 1} if the table starts at the second."
            )
        return first

    def _is_header(self, record: int) -> bool:
        row = self.records.row(record)[: self.width]
        others = [self.records.row(r) for r in self.regular[:100] if r > record]
        words, values = self._counts(record)
        if not self.typed:
            repeats = sum(
                any(o[c] == cell for o in others) for c, cell in enumerate(row[:50]) if cell
            )
            return 2 * repeats <= min(len(row), 50)
        if not others:
            return words > values
        if words >= max(1, values) or self._is_numbering(row, others):
            return True
        if words and not any(self._counts(r)[0] for r in self.regular[:100] if r > record):
            raise UsageError(
                f"{self.text.path}, {self._at(record)} has both words and numbers above columns"
                " of numbers. Pass --header if it names the columns, and otherwise --no-header."
            )
        return False

    def _is_numbering(self, row: list[str], others: list[list[str]]) -> bool:
        """Whether a row is 0, 1, 2, ... as pandas names columns, or years or dates in order."""
        columns = [c for c in range(len(row)) if re.fullmatch(r"[0-9]{1,9}", row[c])]
        numbers, below = (
            [int(row[c]) for c in columns],
            [o[c] for o in others[:5] for c in columns[:50]],
        )
        rest = [kind_of(cell) for c, cell in enumerate(row) if not row[c].isdigit()]
        dates = [
            c for c in self.typed if value_of(row[c], Reading("date", order="mdy")) is not None
        ]
        if dates and all(
            value_of(o[c], Reading("date", order=k)) is None
            for o in others[:5]
            for c in dates
            for k in ("dmy", "mdy")
        ):
            return any(kind_of(o[c]) == "value" for o in others[:5] for c in dates)
        if len(numbers) < 2 or "value" in rest:
            return False
        steps = set(np.sign(np.diff(numbers)).tolist())
        if steps in ({1}, {-1}) and min(numbers) >= 1700 and max(numbers) <= 2200:
            return not any(re.fullmatch(r"(1[789]|2[01])\d\d", cell) for cell in below)
        if numbers != list(range(numbers[0], numbers[0] + len(numbers))) or numbers[0] > 1:
            return False
        header = not row[0] or (
            len(numbers) > 2 and not all(c.lstrip("-").isdigit() or not c for c in below)
        )
        header = header or (
            len(numbers) > 8
            and (numbers[0] == 0 or bool(rest))
            and below[1:2] != [str(int(below[0]) + 1)]
            if below[0].isdigit()
            else header
        )
        if header or (numbers[0] == 0 and len(numbers) > 2) or rest:
            self.warnings.append(
                f"{self.text.path} starts with a row that counts {numbers[0]}, {numbers[1]}, ...,"
                f" which was read as {'the header; see --no-header' if header else 'data; see --header'}."
            )
        return bool(header)

    def _names(self, headers: list[int]) -> tuple[list[str], bool]:
        if not headers:
            return [str(column) for column in range(self.width)], False
        rows = [self.records.row(record)[: self.used[record]] for record in headers]
        if headers[0] not in self.solid:
            rows[0][0] = rows[0][0][1:]
            rows[0] = rows[0][not rows[0][0] and self.dialect.delimiter == b" " :]
        elif self.widths[headers[0]] == self.usual - 1 == self.width - 1 and len(rows) == 1:
            rows[0].insert(0, "")
            self.warnings.append(
                f"The header of {self.text.path} has one name fewer than its rows have values, so"
                " their first was taken for a row index. If it is not, add the missing name."
            )
        width = max(self.width, *map(len, rows))
        parts = zip(*(row + [""] * (width - len(row)) for row in rows), strict=True)
        given = [" ".join(filter(None, map(str.strip, part))) for part in parts]
        has_index = width > 1 and given[0] in ("", "Unnamed: 0")
        names: dict[str, None] = {}
        copies: dict[str, int] = {}
        taken = {unicodedata.normalize("NFC", name) for name in given}
        for column, written in enumerate(given):
            name = base = unicodedata.normalize("NFC", written) or (
                "index" if has_index and not column else str(column)
            )
            while name in names or (name in taken and (name != base or not written)):
                copies[base] = copies.get(base, 0) + 1
                name = f"{base}.{copies[base]}"
            names[name] = None
        if copies:
            self.warnings.append(
                f"{self.text.path} repeats the name {shown(next(iter(copies)))}; copies end in .1, .2 and so on."
            )
        return list(names), has_index
