import ast
import sys
from pathlib import Path

import objectives

PACKAGE = Path(objectives.__file__).parent


def test_the_core_imports_only_torch_tensordict_and_torchrl():
    imported = set()
    for path in PACKAGE.rglob("*.py"):
        if path.relative_to(PACKAGE).parts[0] not in ("lm", "recipes", "cli.py", "__main__.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                imported |= {alias.name for alias in node.names} if isinstance(node, ast.Import) else set()
                imported |= {node.module} if isinstance(node, ast.ImportFrom) else set()
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages == {"objectives", "torch", "tensordict", "torchrl"}
