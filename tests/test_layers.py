"""The layers import only what docs/development.md allows, and the pure ones nothing that does I/O."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
ROWS = re.findall(r"^\| `(\w+)/` \|.*\|(.*)\|$", (ROOT / "docs/development.md").read_text(), re.MULTILINE)
LAYERS = [layer for layer, _ in ROWS]
ALLOWED = {
    layer: set(LAYERS[:row] if "all above" in others else re.findall(r"`(\w+)`", others))
    for row, (layer, others) in enumerate(ROWS)
}
PURE = LAYERS[: LAYERS.index("tracking") + 1]
IMPURE = {
    "os",
    "pathlib",
    "psutil",
    "pynvml",
    "random",
    "socket",
    "sqlite3",
    "subprocess",
    "threading",
    "time",
    "urllib3",
}


def imports(layer, without=()):
    for path in set((ROOT / "oomwatch" / layer).rglob("*.py")) - set(without):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_table_has_every_folder():
    assert sorted(LAYERS) == sorted(path.parent.name for path in ROOT.glob("oomwatch/*/__init__.py"))


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_what_its_row_names_and_those_stand_above_it(layer):
    imported = {name.split(".")[1] for name in imports(layer) if name.startswith("oomwatch.")}
    assert imported - {layer, "__version__"} <= ALLOWED[layer] <= set(LAYERS[: LAYERS.index(layer)])


@pytest.mark.parametrize("layer", PURE)
def test_a_pure_layer_reads_no_clock_file_or_socket(layer):
    assert IMPURE.isdisjoint(name.split(".")[0] for name in imports(layer))


def test_only_the_plugins_that_run_inside_vllm_import_vllm_or_torch():
    names = imports("", without=[ROOT / "oomwatch/gpusim/plugin.py", *ROOT.glob("oomwatch/probe/*/gpu.py")])
    assert {"vllm", "torch"}.isdisjoint(name.split(".")[0] for name in names)


PACKAGE = ROOT / "oomwatch"


def sources_outside(*folders):
    return [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in folders]


def test_only_advice_makes_fixes():
    made = [path for path in sources_outside("advice") if re.search(r"(?<!class )\b(Fix|Avoid)\(", path.read_text())]
    assert made == []


def test_only_the_engine_compares_vllms_versions():
    compared = re.compile(r"([<>]=?|==) \(0, [0-9]+(, [0-9]+)?\)|\(0, [0-9]+(, [0-9]+)?\) [<>]")
    assert [path for path in sources_outside("engine", "gpusim") if compared.search(path.read_text())] == []
