"""One annotation as a box, a mask and keypoints, mended where its meaning is clear."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from pycocotools import mask as coco_mask

#: Told what was mended or left out, in words that follow "3 annotations".
Report: TypeAlias = Callable[[str], None]


@dataclass(frozen=True)
class Object:
    box: list[float]  # left, top, right, bottom
    area: float
    runs: np.ndarray | None
    keypoints: np.ndarray | None
    crowd: bool


def object_of(
    item: dict[str, Any], size: tuple[int, int], masks: bool, keypoints: int, report: Report
) -> Object | None:
    runs = _runs(item.get("segmentation"), size, report) if masks else None
    points = _keypoints(item.get("keypoints"), keypoints, report) if keypoints else None
    box = _box(item.get("bbox"), size, report)
    if box is None:
        if (box := _box_around(runs, points, size)) is None:
            report("with no area inside the photo, left out")
            return None
        report("with a missing or empty box, given the box around the mask or keypoints")
    area = _numbers(item.get("area"))
    if area is None or area.size != 1 or not 0 < area.item() < 1e30:
        whole_box = (box[2] - box[0]) * (box[3] - box[1])
        area = np.array(whole_box if runs is None else runs[1::2].sum())
    if masks and runs is None:
        report("with no usable mask, given the box as one")
        left, top, right, bottom = box
        runs = _rasterised([[left, top, right, top, right, bottom, left, bottom]], size)
    crowd = str(item.get("iscrowd")).lower() in ("1", "1.0", "true")
    return Object(box, area.item(), runs, points, crowd)


def _numbers(value: Any) -> np.ndarray | None:
    """Finite numbers, flattened, even if they were written as text."""
    try:
        numbers = np.array(value, np.float64).ravel()
    except (ValueError, TypeError, OverflowError):
        return None
    return numbers if (np.abs(numbers) < 1e30).all() else None


def _box(value: Any, size: tuple[int, int], report: Report) -> list[float] | None:
    numbers = _numbers(value)
    if numbers is None or len(numbers) != 4:
        return None
    corners = numbers.astype(np.float32)  # added in float32, as torchvision's reference does
    corners[2:] += corners[:2]
    x0, y0, x1, y1 = corners.tolist()
    drawn = [min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)]
    box = [min(max(edge, 0), side) for edge, side in zip(drawn, size[::-1] * 2, strict=True)]
    if box[2] <= box[0] or box[3] <= box[1]:
        return None
    if x1 < x0 or y1 < y0:
        report("with a box of negative width or height, turned round")
    if any(abs(edge - kept) > 1 for edge, kept in zip(drawn, box, strict=True)):
        report("with a box that reaches outside the photo, cut to fit")
    if max(box) <= 1:
        report("with a box inside the first pixel, kept; COCO counts pixels, not fractions")
    return box


def _box_around(
    runs: np.ndarray | None, points: np.ndarray | None, size: tuple[int, int]
) -> list[float] | None:
    if runs is not None and runs[1::2].any():
        encoded = coco_mask.frPyObjects({"counts": runs.tolist(), "size": list(size)}, *size)
        return _box(coco_mask.toBbox(encoded), size, lambda _: None)
    if points is not None and len(seen := points[points[:, 2] > 0, :2]):
        return _box([seen.min(axis=0), np.ptp(seen, axis=0)], size, lambda _: None)
    return None


def _keypoints(value: Any, count: int, report: Report) -> np.ndarray:
    points = np.zeros((count, 3), np.float32)
    numbers = _numbers(value or [])
    if numbers is None or len(numbers) % 3 or len(numbers) > points.size:
        numbers = None
    if numbers is None or not np.isin(numbers[2::3], (0, 1, 2)).all():
        report("with keypoints that are not triples of x, y and 0, 1 or 2, marked as unseen")
    else:
        points[: len(numbers) // 3] = numbers.reshape(-1, 3)
    return points


def _runs(outline: Any, size: tuple[int, int], report: Report) -> np.ndarray | None:
    if isinstance(outline, list) and len(outline) == 1 and isinstance(outline[0], dict):
        outline = outline[0]
    if isinstance(outline, dict):
        return _from_rle(outline, size, report)
    if not isinstance(outline, list) or not outline:
        return None
    if not isinstance(outline[0], list) or all(_is_point(item) for item in outline):
        outline = [outline]
    polygons = []
    for polygon in map(_numbers, outline):
        # pycocotools takes four numbers for a box, and walks every step to a far-away corner.
        if polygon is not None and len(polygon) >= 6 and np.abs(polygon).max() < 16 * max(size):
            polygons.append(polygon.tolist())
    if polygons and (len(polygons) < len(outline) or any(len(p) % 2 for p in polygons)):
        report("with a broken polygon, of which the rest was kept")
    return _rasterised(polygons, size) if polygons else None


def _is_point(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2


def _rasterised(polygons: list[list[float]], size: tuple[int, int]) -> np.ndarray:
    parts = coco_mask.frPyObjects(polygons, *size)
    whole = coco_mask.merge(parts) if parts[1:] else parts[0]
    return _paired(_unpacked(whole["counts"]))


def _from_rle(rle: dict[str, Any], size: tuple[int, int], report: Report) -> np.ndarray | None:
    counts, written_size = rle.get("counts"), _numbers(rle.get("size", size))
    if isinstance(counts, str):
        if counts.startswith("b'") and counts.endswith("'"):  # from str() of pycocotools' bytes
            counts = counts[2:-1].replace("\\\\", "\\")
        valid = counts and min(counts) >= "0" and max(counts) <= "o" and counts[-1] < "P"
        runs = _unpacked(counts.encode()) if valid else None
    else:
        runs = _numbers(counts)
    if runs is None or written_size is None or tuple(written_size) != size or not len(runs):
        return None
    rest = size[0] * size[1] - runs.sum(dtype=np.float64)
    if rest < 0 or runs.min() < 0 or (runs % 1).any():
        return None
    if rest:
        report("with runs that end before the photo does, filled up with background")
        runs = np.append(_paired(runs), rest)
    return _paired(runs)


def _paired(runs: np.ndarray) -> np.ndarray:
    """Background and object in pairs, so that masks can follow one another."""
    return (np.append(runs, 0) if len(runs) % 2 else runs).astype(np.int32)


def _unpacked(text: bytes) -> np.ndarray:
    """The runs in a compressed RLE. pycocotools only gives them as a whole picture.

    A number is written in signed groups of 5 bits, lowest first, and from the fourth on as its
    difference from the number two before.
    """
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes < 32)
    starts = np.append(0, ends[:-1] + 1)
    groups = codes & 31
    groups[ends] -= (groups[ends] & 16) << 1
    shifts = np.arange(len(codes)) - np.repeat(starts, ends - starts + 1)
    runs = np.add.reduceat(groups << 5 * shifts, starts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs
