"""Imports go one way, so that each layer can be read knowing only the layers before it. `selection` precedes all I/O."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "netpick"
LAYERS = """model diagnostics variables node_name output.log errors options output backends selection net host launch
    store rendezvous rdma probe job commands api remote cli""".split()  # noqa: SIM905


def get_layer(module):
    """Return the entry of LAYERS that holds `module`, which is named without the `netpick.` prefix."""
    return max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len)


def list_imports(path):
    """Yield each netpick module that `path` imports. Imports inside functions count too, since they only hide a cycle."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name for name in names if name != "netpick.__version__")


def test_each_layer_imports_only_the_layers_before_it():
    violations, layers_found = [], set()
    for path in {*PACKAGE.rglob("*.py")} - {PACKAGE / "__init__.py", PACKAGE / "__main__.py"}:
        layer = get_layer(".".join(path.relative_to(PACKAGE).with_suffix("").parts))
        layers_found.add(layer)
        imported = (name.removeprefix("netpick.") for name in list_imports(path) if name.startswith("netpick."))
        violations += [(path, name) for name in imported if LAYERS.index(get_layer(name)) > LAYERS.index(layer)]
    assert violations == []
    assert layers_found == set(LAYERS)


def test_no_test_module_imports_another():
    paths = (PACKAGE.parent / "tests").rglob("*.py")
    assert [(path, name) for path in paths for name in list_imports(path) if ".test_" in name] == []
