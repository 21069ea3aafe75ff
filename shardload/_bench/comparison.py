"""Our loader beside torch's on the user's data, each in a fresh process that is watched."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardload._doctor import child
from shardload._machine import usable_cores


@dataclass(frozen=True)
class Measured:
    name: str
    fault: str | None = None
    samples_per_second: float = 0
    first_batch_seconds: float = 0
    private_bytes: int = 0  # of the process and its workers, above what it had before the loader
    shm_bytes: int = 0
    device: str = ""


def compare(
    location: str, split: str, batch_size: int, seconds: float, device: str
) -> Iterator[Measured]:
    contenders = {"shardload": None} | {
        f"torch, num_workers={count}": count for count in (0, min(usable_cores(), 8))
    }
    for name, workers in contenders.items():
        job = json.dumps([location, split, batch_size, seconds, device, workers])
        yield measure(name, child.module("_bench.contender", job), deadline=120 + 3 * seconds)


def measure(name: str, command: list[str], deadline: float) -> Measured:
    idle_shm, peak = _shm_in_use(), [0, 0]

    def watch(pid: int) -> None:
        peak[:] = max(peak[0], private_bytes(pid)), max(peak[1], _shm_in_use() - idle_shm)

    ended = child.run(command, deadline, watch)
    if ended.fault:
        return Measured(name, ended.fault)
    speed, first, idle, device = ended.result
    return Measured(name, None, speed, first, max(0, peak[0] - idle), peak[1], device)


def private_bytes(pid: int) -> int:
    """Memory that the kernel cannot drop, with descendants'. Pages that they share count once."""
    total = 0
    with suppress(OSError):
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(private_bytes(int(number)) for number in children.read_text().split())
    return total


def _shm_in_use() -> int:
    return shutil.disk_usage("/dev/shm").used if Path("/dev/shm").is_dir() else 0
