"""Imports run one way, and backends use public names only."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import normdispatch
import normdispatch.kit

ROOT = Path(__file__).parents[2]
MAY_IMPORT = {
    "dispatch": set(),
    "kit": {"dispatch"},
    "ops": {"dispatch"},
    "compat": {"dispatch", "ops"},
    "nn": {"dispatch", "ops"},
    "models": {"dispatch", "ops", "nn"},
    "diagnostics": {"dispatch", "ops", "nn", "__version__"},
    "testing": {"dispatch", "ops", "diagnostics"},
}
PACKAGES = sorted([*ROOT.glob("backends/normdispatch_*"), *ROOT.glob("plugins/*/src/normdispatch_*")])


def imports(source_root, pattern):
    """(file, dotted name) for all that the matching files import of this project, inside functions too."""
    paths = sorted(source_root.glob(pattern))
    assert paths
    for path in paths:
        file = path.relative_to(source_root)
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, (ast.Import, ast.ImportFrom)) else []
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(file.parent.parts))
                names = [f"{module}.{name}" for name in names]
            yield from ((str(file), name) for name in names if name.startswith("normdispatch"))


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_of_the_core_imports_only_those_below_it(part):
    pattern = f"normdispatch/{part}/**/*.py" if (ROOT / "normdispatch" / part).is_dir() else f"normdispatch/{part}.py"
    allowed = {f"normdispatch.{name}" for name in (part, *MAY_IMPORT[part])}
    if part == "diagnostics":
        allowed.add("normdispatch")  # it tries the library as a user would
    found = imports(ROOT, pattern)
    assert [(file, name) for file, name in found if ".".join(name.split(".")[:2]) not in allowed] == []


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
def test_a_backend_imports_only_public_names_and_no_other_backend(package):
    modules = normdispatch, normdispatch.kit
    public = {module.__name__ for module in modules}
    public |= {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    found = imports(package.parent, f"{package.name}/**/*.py")
    assert [(file, name) for file, name in found if name not in public and name.split(".")[0] != package.name] == []
