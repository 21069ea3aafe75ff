"""The file that an entry of `images` means, and which way up it was annotated."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from shardload._sources.picture_files import is_picture, walk
from shardload._store import pictures
from shardload._store.pictures import BadPicture, Header


def locate(folder: Path, names: Sequence[str]) -> dict[str, str | BadPicture]:
    """Each name's file in the folder. Names may be paths or URLs from another machine."""
    files: dict[str, list[str]] = defaultdict(list)
    for path in walk(folder):
        if is_picture(path):
            files[_folded(os.path.basename(path))].append(path)
    wanted = {name: _parts(name, files) for name in names}
    namesakes = Counter(_folded(parts[-1]) for parts in set(wanted.values()))
    found: dict[str, str | BadPicture] = {}
    claims: dict[object, set[tuple[str, ...]]] = defaultdict(set)
    exact = set()
    for name, parts in wanted.items():
        paths = files.get(_folded(parts[-1]), [])
        below = {tuple(os.path.relpath(path, folder).split(os.sep)): path for path in paths}
        if parts in below:
            found[name] = below[parts]
            exact.add(name)
        else:
            # One path must be the end of the other, unless the file's name alone is unmistakable.
            shared = {path: _shared_end(parts, own) for own, path in below.items()}
            best = [path for path, count in shared.items() if count == max(shared.values())]
            if not best:
                found[name] = BadPicture(f"is not in {folder}")
            elif best[1:] or not (shared[best[0]] or namesakes[_folded(parts[-1])] == 1):
                found[name] = BadPicture(f"could be {' or '.join(best[:3])}, or another photo")
            else:
                found[name] = best[0]
        claims[found[name]].add(parts)
    for name, match in found.items():
        if name not in exact and len(claims[match]) > 1:
            found[name] = BadPicture(f"is not in {folder}: {match} fits another entry as well")
    return found


def _folded(name: str) -> str:
    """As Windows and macOS compare names."""
    return unicodedata.normalize("NFC", name).casefold()


def _parts(name: str, files: dict[str, list[str]]) -> tuple[str, ...]:
    """The name as written if there is such a file, else as a URL."""
    for spelling in (name, name.strip(), unquote(name), unquote(name.partition("?")[0])):
        parts = tuple(p for p in spelling.replace("\\", "/").split("/") if p not in ("", "."))
        if parts and _folded(parts[-1]) in files:
            return parts
    return (name,)


def _shared_end(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    pairs = list(zip(reversed(one), reversed(other), strict=False))
    return len(pairs) if all(_folded(a) == _folded(b) for a, b in pairs) else 0


def headers(paths: Sequence[str | BadPicture]) -> list[Header | BadPicture]:
    found: list[Header | BadPicture] = []
    for path in paths:
        try:
            if isinstance(path, BadPicture):
                raise path
            with open(path, "rb") as file:
                found.append(pictures.header(file))
        except BadPicture as fault:
            found.append(BadPicture(str(fault)))
        except OSError as error:
            found.append(BadPicture(f"cannot be read ({error.strerror})"))
    return found


def annotated_upright(header: Header, size: tuple[int, int] | None) -> bool | None:
    """Whether the annotations follow the photo's EXIF turn; None if its size does not tell."""
    stored, upright = header.size(1), header.size()
    if size not in (None, stored, upright):
        assert size
        raise BadPicture(
            f"is {upright[1]} wide and {upright[0]} high, but was annotated at {size[1]} by"
            f" {size[0]}, so its objects would be misplaced"
        )
    return None if size is None or stored == upright else size == upright
