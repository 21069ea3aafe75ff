"""The jobs that every loader in compare.py must do, and the check that it has done them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from coco_data import generated


@dataclass
class Dense:
    """Shuffled batches of `(x - mean) / std` as float32, with each row's number as its label."""

    name: str
    rows: int
    shape: tuple[int, ...]
    dtype: str
    batch_size: int

    def arrays(self):
        random, shape = np.random.default_rng(0), (self.rows, *self.shape)
        x = random.integers(0, 256, shape, np.uint8) if self.pictures else random.random(shape, "f")
        return x, np.arange(self.rows)

    @property
    def pictures(self):
        return self.dtype == "uint8"

    @cached_property
    def moments(self):
        """Close to those of the data, in stored units, by channel or column."""
        shape, top = ((3, 1, 1), 255) if self.pictures else (self.shape, 1)
        return torch.full(shape, 0.5 * top), torch.full(shape, 0.29 * top)

    def normalised(self, batches, device):
        """For peers: send what is stored, and normalise a whole batch in place on the device."""
        mean, std = (moment.to(device) for moment in self.moments)
        for batch in batches:
            x, y = (torch.as_tensor(field).to(device, non_blocking=True) for field in batch)
            yield x.float().sub_(mean).div_(std), y

    def check(self, batches):
        x, seen = torch.from_numpy(self.arrays()[0]), []
        for batch, y in batches:
            assert batch.dtype == torch.float32 and len(y) <= self.batch_size
            seen += (y := y.cpu().flatten()).tolist()
            expected = (x[y] - self.moments[0]) / self.moments[1]
            assert torch.allclose(batch.cpu(), expected, atol=1e-4)
        assert seen != sorted(seen) == list(range(self.rows))


@dataclass
class Coco:
    """Shuffled lists of uint8 photos, and of targets with boxes, labels and full masks."""

    name: str = "coco"
    rows: int = 500
    batch_size: int = 4

    @property
    def source(self):
        return generated(self.rows, 3650)

    def records(self):
        """Each photo's bytes and its objects, with the masks rasterised once."""
        from pycocotools.coco import COCO

        annotations, photos = self.source
        coco = COCO(annotations)
        for number, entry in coco.imgs.items():
            objects = coco.imgToAnns[number]
            boxes = np.float32([item["bbox"] for item in objects]).reshape(-1, 4)
            boxes[:, 2:] += boxes[:, :2]
            yield {
                "image_id": number,
                "photo": (photos / entry["file_name"]).read_bytes(),
                "boxes": boxes.tobytes(),
                "labels": np.int64([item["category_id"] for item in objects]).tobytes(),
                "masks": b" ".join(coco.annToRLE(item)["counts"] for item in objects),
            }

    def check(self, batches):
        records, seen = list(self.records()), []
        for images, targets in batches:
            for image, target in zip(images, targets, strict=True):
                seen.append(target["image_id"])
                if len(seen) % 10 == 0:
                    right_image, right = decoded(records[target["image_id"]])
                    assert (image.cpu().float() - right_image).abs().mean() < 0.5
                    for key in ("boxes", "labels", "masks"):
                        assert torch.allclose(target[key].cpu(), right[key]), key
        assert seen != sorted(seen) == list(range(self.rows))


def decoded(record):
    """A sample from one of `Coco.records`."""
    from pycocotools import mask as coco_mask
    from torchvision.io import decode_jpeg

    image = decode_jpeg(torch.frombuffer(bytearray(record["photo"]), dtype=torch.uint8))
    size = list(image.shape[1:])
    rles = [{"size": size, "counts": counts} for counts in record["masks"].split()]
    masks = coco_mask.decode(rles) if rles else np.zeros((*size, 0), np.uint8)
    return image, {
        "image_id": record["image_id"],
        "boxes": torch.tensor(np.frombuffer(record["boxes"], np.float32)).view(-1, 4),
        "labels": torch.tensor(np.frombuffer(record["labels"], np.int64)),
        "masks": torch.from_numpy(masks).permute(2, 0, 1),
    }


WORKLOADS = {
    work.name: work
    for work in (
        Dense("wide", 50_000, (2760,), "float32", 1000),
        Dense("narrow", 500_000, (32,), "float32", 64),
        Dense("cifar", 50_000, (3, 32, 32), "uint8", 800),
        Coco(),
    )
}
