"""Imports point one way, what converts never needs torch, and only `_device` calls CUDA."""

import ast
import re
from graphlib import CycleError, TopologicalSorter

import pytest
from support import ROOT

PACKAGE = ROOT / "shardload"
COMMON = {"_checks", "_errors", "_machine", "_memory", "_pool", "_progress", "_stopping", "_text"}
COMMON |= {"_turns"}
#: Each of these may import those before it.
LOADING = ["_store", "_order", "_nested", "_device", "_padding", "collate", "_codecs", "_data"]
LOADING += ["transforms", "_sampling", "_parallel", "_engine", "_duplicates", "_frameworks"]
LOADING += ["_loader"]
MAY_IMPORT = {
    **{name: set(LOADING[:number]) for number, name in enumerate(LOADING)},
    **{name: set() for name in (*COMMON, "_store", "_order", "_nested", "_frameworks")},
    "_sources": {"_store"},
    "_converter": {"_sources", "_store"},
    "_encoder": {"_sources", "_store"},
    "_dataset": {"_encoder", *LOADING[: LOADING.index("transforms") + 1]},
    "_mix": {"_data", "_order"},
    "_loading": {"_dataset", "_parallel"},
    "integrations": {"_data", "_engine", "_frameworks", "_loader", "_sampling"},
    "_doctor": set(LOADING),
    "_bench": {"_doctor", *LOADING},
    "_preview": {"_data", "_dataset", "_store"},
    "_own_samples": {"_codecs", "_data", "_device", "_sources", "_store"},
    "_api": {"_converter", "_data", "_dataset", "_own_samples", "_sources", "_store"},
    "_cli": {"_bench", "_converter", "_doctor", "_preview", "_store"},
}
WITHOUT_TORCH = {*COMMON, "_store", "_order", "_sources", "_converter", "_cli"}


def imports_in(path):
    """Wherever they stand: also inside functions, and for type checkers."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def imported_by(part):
    for path in [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]:
        yield from imports_in(path)


def cycle_in(package):
    files = {
        path.relative_to(package.parent).with_suffix("").parts: path
        for path in package.rglob("*.py")
    }
    files = {name[:-1] if name[-1] == "__init__" else name: path for name, path in files.items()}
    graph = {
        name: {tuple(to if tuple(to) in files else to[:-1]) for to in imports_in(path)}
        for name, path in files.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return [".".join(name) for name in error.args[1]]
    return None


def test_every_part_is_listed():
    assert {path.stem for path in PACKAGE.glob("[!.]*") if "__" not in path.name} == {
        *MAY_IMPORT,
        "py",
    }


@pytest.mark.parametrize("part", sorted(MAY_IMPORT))
def test_directions(part):
    imports = list(imported_by(part))
    ours = {name[1] for name in imports if name[0] == "shardload" and name[1:]}
    assert ours - {"__version__"} <= {part, *COMMON, *MAY_IMPORT[part]}
    outside = {name[0] for name in imports}
    assert part not in WITHOUT_TORCH or not outside & {"torch", "torchvision"}
    assert part in ("_sources", "_converter") or not outside & {"zarr", "pycocotools"}
    assert part == "integrations" or not outside & {"accelerate", "lightning", "transformers"}


def test_no_module_leads_back_to_itself():
    assert cycle_in(PACKAGE) is None


def test_that_check_finds_a_cycle_through_a_function(tmp_path):
    (package := tmp_path / "toy").mkdir()
    (package / "one.py").write_text("from toy.two import something")
    (package / "two.py").write_text("def something():\n    from toy import one")
    assert set(cycle_in(package)) == {"toy.one", "toy.two"}


@pytest.mark.parametrize(
    ("pattern", "place"),
    [
        (
            r"torch\.(cuda|accelerator)\.\w+[.(]|cuda\.bindings|pin_memory\(|record_stream",
            "_device",
        ),
        (r"data\.(Subset|ConcatDataset)|utils\.data import .*(Subset|Concat)", "_data/adapter.py"),
    ],
)
def test_what_belongs_in_one_place_is_nowhere_else(pattern, place):
    code = {path: re.sub(">>> .*", "", path.read_text()) for path in PACKAGE.rglob("*.py")}
    found = [path for path, text in code.items() if re.search(pattern, text)]
    assert found and all(path.is_relative_to(PACKAGE / place) for path in found), found
