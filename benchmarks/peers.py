"""Each loader of compare.py, used as its documentation advises for speed.

A function takes the workload, a folder for its converted data, a worker count and the device. It
returns a function that starts a pass.
"""

import os
from dataclasses import replace

import numpy as np
import torch
from torch.utils import data
from workloads import Coco, decoded

import shardload
from shardload import transforms as T
from shardload._nested import map_tensors


def ours(work, folder, workers, device, cache="none"):
    if isinstance(work, Coco):
        annotations, photos = work.source
        ds = shardload.convert(annotations, folder / "ds", images=photos)
        ds, transform = ds.select("image", "boxes", "labels", "masks", "image_id"), None
    else:
        if not (folder / "ds").exists():
            shardload.convert(dict(zip("xy", work.arrays(), strict=True)), folder / "ds")
        ds, (mean, std) = shardload.open(folder / "ds"), work.moments
        transform = T.Standardize()
        transform.load_state_dict({"center": mean, "scale": std})
        if work.pictures:
            transform = T.Normalize((mean.flatten() / 255).tolist(), (std.flatten() / 255).tolist())
    options = {"transform": transform, "device": device, "cache": cache}
    return shardload.DataLoader(ds, work.batch_size, shuffle=True, **options).__iter__


def ours_cached(work, folder, workers, device):
    return ours(work, folder, workers, device, cache="device")


def torch_loader(work, folder, workers, device):
    if isinstance(work, Coco):
        return _passes(
            work, _loader(work, _Decoding(list(work.records())), workers, device), device
        )
    tensors = data.TensorDataset(*map(torch.from_numpy, work.arrays()))
    return _passes(work, _loader(work, tensors, workers, device), device)


def memmap(work, folder, workers, device):
    """One sorted gather for each batch, in the training process or in torch's workers."""
    if not (folder / "y.npy").exists():
        for name, array in zip("xy", work.arrays(), strict=True):
            np.save(folder / name, array)
    x, y = (np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in "xy")
    return _by_batch(work, lambda rows: (x[rows], y[rows]), workers, device)


def resident(work, folder, workers, device):
    x, y = (torch.from_numpy(array).to(device) for array in work.arrays())

    def batches():
        order = torch.randperm(work.rows, device=device)
        return ((x[rows], y[rows]) for rows in order.split(work.batch_size))

    return lambda: work.normalised(batches(), device)


def tensordict(work, folder, workers, device):
    from tensordict import TensorDict

    if not (folder / "td").exists():
        arrays = dict(zip("xy", map(torch.from_numpy, work.arrays()), strict=True))
        TensorDict(arrays, [work.rows]).memmap_(folder / "td")
    stored = TensorDict.load_memmap(folder / "td")
    return _by_batch(work, lambda rows: _pair(stored[torch.from_numpy(rows)]), workers, device)


def hf_datasets(work, folder, workers, device):
    import datasets
    import pyarrow as pa

    if not (folder / "hf").exists():
        if isinstance(work, Coco):
            table = pa.Table.from_pylist(list(work.records()))
        else:
            x, y = work.arrays()
            table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), x[0].size), "y": y})
        datasets.Dataset(table, fingerprint=work.name).save_to_disk(folder / "hf")
    stored = datasets.load_from_disk(folder / "hf")
    if isinstance(work, Coco):
        return _passes(work, _loader(work, _Decoding(stored), workers, device), device)
    stored = stored.with_format("arrow")  # its tensor formats convert row by row

    def gather(rows):
        table = stored[rows.tolist()].combine_chunks()
        x = table["x"].chunk(0).flatten().to_numpy().reshape(-1, *work.shape)
        return x, table["y"].to_numpy()

    return _by_batch(work, gather, workers, device)


def litdata(work, folder, workers, device):
    """It shuffles by chunk, which is less than the others do."""
    import litdata
    from litdata.streaming import Cache

    coco = isinstance(work, Coco)
    if not (folder / "index.json").exists():
        cache = Cache(str(folder), chunk_bytes="64MB")
        rows = () if coco else ((x.ravel(), int(y)) for x, y in zip(*work.arrays(), strict=True))
        for number, item in enumerate(work.records() if coco else rows):
            cache[number] = item
        cache.done()
        cache.merge()
    options = {"transform": decoded} if coco else {}
    loader = litdata.StreamingDataLoader(
        litdata.StreamingDataset(str(folder), shuffle=True, drop_last=False, **options),
        batch_size=work.batch_size,
        num_workers=workers,
        collate_fn=shardload.collate.lists if coco else None,
        pin_memory=device != "cpu",
    )
    if coco:
        return _passes(work, loader, device)
    return lambda: work.normalised(((x.view(-1, *work.shape), y) for x, y in loader), device)


def ffcv(work, folder, workers, device):
    """With the normalisation compiled into its pipeline."""
    from ffcv import DatasetWriter, Loader, fields, transforms
    from ffcv.fields import decoders
    from ffcv.loader import OrderOption
    from ffcv.pipeline.allocation_query import AllocationQuery
    from ffcv.pipeline.compiler import Compiler
    from ffcv.pipeline.operation import Operation

    mean, std = (moment.expand(work.shape).flatten().numpy() for moment in work.moments)
    inverse, path = 1 / std, str(folder / "data.beton")
    if not os.path.exists(path):
        x, y = work.arrays()
        kinds = {"x": fields.NDArrayField(x.dtype, mean.shape), "y": fields.IntField()}
        rows = list(zip(x.reshape(work.rows, -1), y, strict=True))
        DatasetWriter(path, kinds, num_workers=1).from_indexed_dataset(rows)

    class Normalise(Operation):
        def generate_code(self):
            in_parallel = Compiler.get_iterator()

            def normalise(rows, out):
                for i in in_parallel(len(rows)):
                    for j in range(len(mean)):
                        out[i, j] = (np.float32(rows[i, j]) - mean[j]) * inverse[j]
                return out[: len(rows)]

            normalise.is_parallel = True
            return normalise

        def declare_state_and_memory(self, state):
            floats = np.dtype(np.float32)
            return replace(state, dtype=floats, jit_mode=True), AllocationQuery(mean.shape, floats)

    last = [transforms.ToTensor(), transforms.ToDevice(torch.device(device))]
    loader = Loader(
        path,
        work.batch_size,
        num_workers=max(1, workers),
        order=OrderOption.RANDOM,
        drop_last=False,
        pipelines={
            "x": [decoders.NDArrayDecoder(), Normalise(), *last],
            "y": [decoders.IntDecoder(), transforms.ToTensor()],
        },
    )
    return lambda: ((x.view(-1, *work.shape), y) for x, y in loader)


class _Decoding(data.Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return decoded(self.records[index])


class _Gathering(data.Dataset):
    def __init__(self, gather):
        self.gather = gather

    def __getitem__(self, rows):
        return self.gather(rows)


class _SortedBatches:
    def __init__(self, work):
        self.work = work

    def __iter__(self):
        order, size = np.random.permutation(self.work.rows), self.work.batch_size
        return (np.sort(order[start : start + size]) for start in range(0, len(order), size))


def _pair(batch):
    return batch["x"], batch["y"]


def _tuning(workers, device):
    return {
        "num_workers": workers,
        "persistent_workers": workers > 0,
        "pin_memory": device != "cpu",
    }


def _loader(work, dataset, workers, device):
    collate = shardload.collate.lists if isinstance(work, Coco) else None
    return data.DataLoader(
        dataset, work.batch_size, True, collate_fn=collate, **_tuning(workers, device)
    )


def _by_batch(work, gather, workers, device):
    batches = _SortedBatches(work)
    if not workers:
        return lambda: work.normalised(map(gather, batches), device)
    loader = data.DataLoader(_Gathering(gather), None, sampler=batches, **_tuning(workers, device))
    return _passes(work, loader, device)


def _passes(work, loader, device):
    if isinstance(work, Coco):
        return lambda: (map_tensors(lambda t: t.to(device, non_blocking=True), b) for b in loader)
    return lambda: work.normalised(loader, device)


#: name: function, the module it needs, whether it can do COCO, whether workers are worth trying
PEERS = {
    "shardload": (ours, "shardload", True, False),
    'shardload, cache="device"': (ours_cached, "shardload", False, False),
    "resident tensor": (resident, "torch", False, False),
    "torch DataLoader": (torch_loader, "torch", True, True),
    "memmap gather": (memmap, "numpy", False, True),
    "tensordict": (tensordict, "tensordict", False, True),
    "FFCV": (ffcv, "ffcv", False, True),
    "HF datasets": (hf_datasets, "datasets", True, True),
    "LitData": (litdata, "litdata", True, True),
}
