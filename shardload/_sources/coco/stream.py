"""The entries of a JSON document's top-level lists, one at a time, in bounded memory.

The standard decoder does the parsing. Unlike the streaming parsers, it takes the NaN and the
integers beyond 64 bits that Python's own exporters write.
"""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from shardload._errors import UsageError

_PIECE = 1 << 20  # characters
_MAX_ENTRY = 1 << 26
_SPACE = re.compile(r"[ \t\r\n\x1a]*")


def _as_cp1252(error: Any) -> tuple[str, int]:
    """What Python writes on a western Windows, unless it is told to write UTF-8."""
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("shardload-cp1252", _as_cp1252)


def entries(path: Path) -> Iterator[tuple[str, Any]]:
    """`(key, entry)` for each entry of a list, and `(key, value)` for any other value."""
    with open(path, "rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    errors = "shardload-cp1252" if encoding.startswith("utf-8") else "replace"
    with open(path, encoding=encoding, errors=errors) as file:
        text = _Text(file, path)
        if not text.takes("{"):
            found = "is a list, as of detections" if text.peek() == "[" else "is empty"
            found = found if text.peek() in "[" else f"starts with {text.text[text.at :][:20]!r}"
            raise UsageError(
                f"{path} {found}; expected a JSON object with 'images' and 'annotations'."
                " Export the data set in the COCO format."
            )
        for _ in text.items("}"):
            key = text.value()
            text.expect(":")
            if text.takes("["):
                for _ in text.items("]"):
                    yield key, text.value()
            else:
                yield key, text.value()
        if text.peek():
            raise text.fault("Expecting the end of the file")


class _Text:
    def __init__(self, file: TextIO, path: Path) -> None:
        self.file, self.path = file, path
        self.text, self.at = "", 0
        self.line, self.column = 1, 1  # where `text` starts
        self.decode = json.JSONDecoder(strict=False).raw_decode

    def peek(self) -> str:
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def takes(self, mark: str) -> bool:
        found = self.peek() == mark
        self.at += found
        return found

    def expect(self, mark: str) -> None:
        if not self.takes(mark):
            raise self.fault(f"Expecting {mark!r}")

    def items(self, end: str) -> Iterator[None]:
        """Stops before each item of a list or object, for the caller to read it."""
        while not self.takes(end):
            yield
            if self.peek() != end:
                self.expect(",")

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self.decode(self.text, self.at)
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self.text) - 16 or "Unterminated" in error.msg
                if not near_end or len(self.text) > _MAX_ENTRY or not self._read_more():
                    self.at = error.pos
                    raise self.fault(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self.fault(str(error)) from None
            else:
                if end < len(self.text) - 2 or not self._read_more():  # a number may go on
                    self.at = end
                    return value

    def fault(self, finding: str) -> UsageError:
        line, column = self._position()
        state = "is not valid JSON" if self.peek() and "Unterm" not in finding else "is cut off"
        return UsageError(
            f"{self.path} {state} at line {line:,}, column {column:,}: {finding}."
            " Mend it, or export it again."
        )

    def _position(self) -> tuple[int, int]:
        lines = self.text.count("\n", 0, self.at)
        start = self.text.rfind("\n", 0, self.at) if lines else -self.column
        return self.line + lines, self.at - start

    def _read_more(self) -> bool:
        if more := self.file.read(max(_PIECE, len(self.text) - self.at)):
            self.line, self.column = self._position()
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
