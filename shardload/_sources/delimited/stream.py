"""A text file as UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from shardload._errors import StorageError, UsageError
from shardload._sources.table.tally import shown
from shardload._text import listing

_BLOCK = 1 << 18
_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PACKERS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh[1-9](1AY&SY|\x17rE8P)": "bzip2",
    rb"\xfd7zXZ\x00": "xz",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"PK\x03\x04": "zip",
}


class Text:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.asked = path, _checked(encoding)
        with open(path, "rb") as file:
            start = file.read(10)
        self.packer = next((name for sign, name in _PACKERS.items() if re.match(sign, start)), None)
        with self._opened() as file:
            self.start = file.read(4096)
        self.encoding = self.asked or _announced(self.start)
        #: The first word that showed the file not to be UTF-8, once it has been met.
        self.western: str | None = None
        #: Whether what has been yielded so far is the file's own bytes; how many were read.
        self.verbatim, self.consumed = True, 0

    def blocks(self) -> Generator[bytes, None, None]:
        name = self.encoding or "utf-8"
        decoder, plain, offset = codecs.getincrementaldecoder(name)(), True, 0
        self.verbatim = not self.packer and name == "utf-8"
        with self._opened() as file:
            while True:
                block, held = file.read(_BLOCK), decoder.getstate()[0]
                self.consumed = self._raw.tell()
                try:
                    if name in ("utf-8", "cp1252") and not held and block.isascii():
                        yield block
                    else:
                        if plain and not self.encoding and _is_western(block):
                            name, decoder = "cp1252", codecs.getincrementaldecoder("cp1252")()
                            self.verbatim, self.western = False, _first_word(block)
                        if name == "cp1252" and not self.encoding:
                            _refuse_unless_western(block)
                        text, plain = decoder.decode(block, final=not block), False
                        yield block if name == "utf-8" else text.encode()
                except UnicodeError as error:
                    raise self._undecodable(offset + getattr(error, "start", 0), name) from None
                if not block:
                    return
                offset += len(block)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            file: Any = stack.enter_context(open(self.path, "rb"))
            self._raw = file
            try:
                if self.packer == "zip":
                    file = self._member(stack.enter_context(zipfile.ZipFile(file)))
                elif self.packer in ("zstd", "lz4"):
                    file = pa.CompressedInputStream(file, self.packer)
                elif self.packer:
                    file = {"gzip": gzip, "bzip2": bz2, "xz": lzma}[self.packer].open(file)
                yield stack.enter_context(file)
            except (
                *(EOFError, OSError, RuntimeError, UnicodeError),
                *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
            ) as error:
                if not self.packer or isinstance(error, StorageError):
                    raise
                raise UsageError(
                    f"{self.path} is a damaged or incomplete {self.packer} file ({error})."
                    " Fetch or compress it again."
                ) from None

    def _member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        names = [n for n in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", n)]
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise UsageError(f"{self.path} is a spreadsheet or document. Save the table as CSV.")
        if len(names) != 1:
            raise UsageError(
                f"{self.path} holds {listing(names, 4) or 'nothing'}; expected one table."
                " Unpack it and name the files."
            )
        return archive.open(names[0])

    def _undecodable(self, offset: int, name: str) -> UsageError:
        line = 1
        with self._opened() as file:
            while offset > 0 and (block := file.read(min(offset, _BLOCK))):
                line, offset = line + block.count(b"\n"), offset - len(block)
        expected = name if self.encoding else "UTF-8 throughout, or Western Windows text"
        return UsageError(
            f"{self.path}, line {line}: the text is not in the expected encoding ({expected})."
            " Name the file's with --encoding, such as cp1250, cp1251, shift_jis, gbk or latin-1,"
            " or save it as UTF-8."
        )

    def describe(self) -> str:
        if self.western:
            return f"Windows-1252 text (which gives {shown(self.western)}; see --encoding)"
        return f"{(self.encoding or 'utf-8').upper()} text"

    def size(self) -> int:
        return os.path.getsize(self.path)


def _checked(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        b"    ".decode(encoding, "replace")  # refuses codecs that are not for text
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            f"--encoding is {encoding!r}; expected a name such as utf-8, cp1252 or shift_jis."
        ) from None


def _announced(start: bytes) -> str | None:
    """From a byte order mark, or from the zeros in every other byte of UTF-16."""
    for mark, name in _BOMS.items():
        if start.startswith(mark):
            return name
    for name, zeros, others in (("le", start[1::2], start[::2]), ("be", start[::2], start[1::2])):
        if 2 * zeros.count(0) > len(zeros) > 1 and 10 * others.count(0) < len(others):
            return f"utf-16-{name}"
    return None


def _is_western(block: bytes) -> bool:
    """Whether the first byte beyond ASCII is already no UTF-8."""
    try:
        codecs.utf_8_decode(block, "strict", len(block) < _BLOCK)
    except UnicodeDecodeError as error:
        return block[: error.start].isascii()
    return False


def _refuse_unless_western(block: bytes) -> None:
    """Western words have an accent here and there. Other scripts and UTF-8 come in runs."""
    runs = list(re.finditer(rb"[\x80-\xff]+", block))
    long = [run for run in runs if len(run[0]) > 3 or (len(run[0]) == 3 and len(set(run[0])) > 1)]
    odd = long[0] if 5 * len(long) > len(runs) else None
    if odd := odd or re.search(rb"\xc3[\xa1-\xbf]|\xe2\x80[\x90-\xaf]", block):
        raise UnicodeDecodeError("cp1252", block, odd.start(), odd.end(), "not Western")


def _first_word(block: bytes) -> str:
    found = re.search(rb"[A-Za-z]{0,12}[\x80-\xff][A-Za-z\x80-\xff]{0,12}", block)
    return found[0].decode("cp1252", "replace") if found else ""
