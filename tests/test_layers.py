"""The package's layers import in one direction, as docs/architecture.md draws them."""

import ast
import graphlib
import re
from pathlib import Path

import jaxquant

PACKAGE = Path(jaxquant.__file__).parent
# Any other module is in the lowest layer.
ABOVE_THE_BASE = [
    {"reference"},
    {"kernels"},
    {"primitives", "forcing"},
    {"ops"},
    {"model"},
    {"files"},
    {"checkpoints"},
    {"jaxquant"},
    {"__main__"},
]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imports(module):
    """Also those inside functions."""
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


GRAPH = {module: set(imports(module)) for module in MODULES}


def layer(module):
    part = module.removeprefix("jaxquant.").partition(".")[0]
    return next((i for i, parts in enumerate(ABOVE_THE_BASE, 1) if part in parts), 0)


def test_no_module_imports_from_a_higher_layer():
    assert {*map(layer, MODULES)} == {*range(len(ABOVE_THE_BASE) + 1)}
    edges = ((module, used) for module in MODULES for used in GRAPH[module] & MODULES.keys())
    assert [(module, used) for module, used in edges if layer(used) > layer(module)] == []


def test_there_is_no_cycle_within_a_layer():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) >= MODULES.keys()


def test_the_package_needs_no_model_library_and_nothing_else_of_the_repository():
    used = {name.partition(".")[0] for names in GRAPH.values() for name in names}
    assert used.isdisjoint({"benchmarks", "examples", "equinox", "flax", "onnx", "torch"})


def test_the_back_ends_share_code_only_through_common():
    root = Path(__file__).parents[1]
    for folder in ("common", "cpu", "cuda"):
        sources = [
            p for p in (root / folder).rglob("*") if p.suffix in (".h", ".cc", ".cu", ".cuh")
        ]
        included = {
            name for p in sources for name in re.findall(r'#include "(\w+)/', p.read_text())
        }
        assert included - {"xla"} == {"common", folder}
