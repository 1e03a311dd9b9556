"""Imports point one way, from the command line down to the kernels."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "lipspline"
# A subpackage or module imports only from itself and from the rows below its own.
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"experiments", "training", "sklearn", "exporting"},
    {"reader"},
    {"pipeline", "search", "frontend"},
    {"encoder"},
    {"recipes"},
    {"data"},
    {"vision", "words"},
    {"kernels", "parallel"},
    {"checks", "devices", "precision", "solving"},
    {"conventions", "errors", "__version__"},
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def iter_imported_names(path):
    """The part after `lipspline.` of every import in the file, lazy ones included."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path}: a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
            yield from (name.split(".")[1] for name in names if name.startswith("lipspline."))


def test_imports_point_to_lower_layers():
    violations = []
    for path in sorted(PACKAGE.rglob("*.py")):
        importer = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for imported in set(iter_imported_names(path)) - {importer}:
            if importer == "kernels" or DEPTHS[imported] <= DEPTHS[importer]:
                violations.append(f"{path.relative_to(PACKAGE)} imports {imported}")
    assert violations == []
