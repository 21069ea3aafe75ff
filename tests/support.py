"""What several test files need."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PUBLIC_DATA = Path(os.environ.get("SHARDLOAD_TEST_DATA", ROOT.parent / "shared" / "data"))
#: For `parametrize("device", DEVICES)`.
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def public(name):
    """A real, public data file. These are not part of the project, so the test may skip."""
    if not (PUBLIC_DATA / name).exists():
        pytest.skip(f"the public test data ({name}) is not in {PUBLIC_DATA}")
    return PUBLIC_DATA / name


def search_path(package):
    """With the programs of a package that tools/test installs, for .venv and .venv/oldest alike."""
    places = ROOT / ".venv", Path(sys.prefix), Path(sys.prefix).parent
    return ":".join([*(f"{place}/{package}/bin" for place in places), os.environ["PATH"]])


def as_polars(table):
    """Before version 18, pyarrow cannot read Polars' own strings."""
    import polars
    import pyarrow

    frame = polars.from_arrow(table)
    return frame if int(pyarrow.__version__.partition(".")[0]) >= 18 else frame.to_arrow()


def python(*arguments, check=True, timeout=240, **options):
    """Run Python in a process of its own."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def command(*arguments, **options):
    """Run `shardload ...`. Whatever happens, a user sees no traceback."""
    done = python("-m", "shardload", *arguments, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def _own_ports():
    """Below those that the kernel hands out, which any socket may take before our server starts.

    Each worker of pytest has its own, and two runs at once start at different places.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(20_000 + worker, 29_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    first = os.getpid() % len(ports)
    for port in [*ports[first:], *ports[:first]]:
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


_PORTS = _own_ports()


def free_ports(count):
    return [next(_PORTS) for _ in range(count)]


def torchrun(ranks, *arguments, **options):
    (port,) = free_ports(1)
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return python(
        *launcher, "--master-addr=127.0.0.1", f"--master-port={port}", *arguments, **options
    )


def exactly(device):
    return torch.device(device, 0) if device == "cuda" else torch.device(device)
