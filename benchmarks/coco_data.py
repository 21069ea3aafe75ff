"""Generated COCO sets with the real one's sizes of photos, polygons and object counts."""

import json
import os

import numpy as np
from common import DATA
from PIL import Image

#: Heights and widths, in about the shares that train2017 has.
SIZES = [(480, 640)] * 6 + [(427, 640)] * 6 + [(640, 480), (640, 427)] * 2
SIZES += [(375, 500), (500, 375), (360, 640), (612, 612)]


def generated(images, objects, detailed=True):
    """The JSON and the folder of photos. Those without detail take no room, for large sets."""
    root, random = DATA / f"coco-{images}-{objects}", np.random.default_rng(0)
    path, photos = root / "instances_train.json", root / "train"
    if path.exists():
        return path, photos
    photos.mkdir(parents=True, exist_ok=True)
    entries = []
    for number in range(images):
        height, width = SIZES[number % len(SIZES)]
        if number < 1000:
            _photo(random, height, width, detailed).save(
                photos / f"{number}.jpg", quality=92, subsampling=0
            )
        elif not (photos / f"{number}.jpg").exists():
            os.link(photos / f"{number % 1000}.jpg", photos / f"{number}.jpg")
        entries.append(
            {"id": number, "file_name": f"{number}.jpg", "height": height, "width": width}
        )
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 81)]
    shares = random.exponential(size=images)
    with open(draft := path.with_suffix(".tmp"), "w") as file:
        file.write(json.dumps({"images": entries, "categories": categories})[:-1])
        for number, image in enumerate(random.choice(images, objects, p=shares / shares.sum())):
            file.write(", " if number else ', "annotations": [')
            file.write(json.dumps({"id": number + 1, **_object(random, entries[image])}))
        file.write("]}")
    return draft.rename(path), photos


def _photo(random, height, width, detailed):
    shape = (height // 5, width // 5, 3) if detailed else (1, 1, 3)
    return Image.fromarray(random.integers(0, 256, shape, np.uint8)).resize((width, height))


def _object(random, entry):
    size = np.array([entry["width"], entry["height"]])
    radius = size * (0.01 + 0.4 * random.random(2) * random.random() ** 2)
    angles = np.linspace(0, 6.2, random.integers(8, 52))
    outline = np.stack([np.cos(angles), np.sin(angles)], 1) * random.uniform(
        0.8, 1, (len(angles), 1)
    )
    points = (random.uniform(radius, size - radius) + radius * outline).round(2)
    box = np.concatenate([points.min(0), np.ptp(points, axis=0)]).round(2).tolist()
    return {
        "image_id": entry["id"],
        "category_id": int(random.integers(1, 81)),
        "segmentation": [points.ravel().tolist()],
        "bbox": box,
        "area": box[2] * box[3] * 0.7,
        "iscrowd": 0,
    }
