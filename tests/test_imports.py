"""What the source imports, beside what pyproject.toml declares."""

import ast
import re
import runpy
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import objectives

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "objectives"


def imported(paths):
    """The other projects' packages that these files name in an import statement."""
    modules = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            modules |= {alias.name for alias in node.names} if isinstance(node, ast.Import) else set()
            modules |= {node.module} if isinstance(node, ast.ImportFrom) else set()
    packages = {module.partition(".")[0] for module in modules}
    return packages - sys.stdlib_module_names - {"objectives", "objectives_envs"}


def test_the_core_imports_only_torchrl_and_what_that_needs():
    optional = ("lm", "recipes", "cli.py", "__main__.py")
    core = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in optional]
    assert imported(core) == {"torch", "tensordict", "torchrl", "numpy"}


def test_every_package_that_we_import_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    for_users = [line for extra in extras.keys() - {"bench", "test", "dev"} for line in extras[extra]]
    declared = {canonicalize_name(Requirement(line).name) for line in project["dependencies"] + for_users}

    paths = [*PACKAGE.rglob("*.py"), *(ROOT / "envs").rglob("*.py")]
    source = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    packages = imported(paths) | set(re.findall(r'require\("(\w+)', source))
    providers = packages_distributions()
    assert {p for p in packages if not declared & set(map(canonicalize_name, providers.get(p, [p])))} == set()


def test_the_changelog_begins_with_this_version():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert re.search(r"^## (\S+)", changelog, re.MULTILINE)[1] == objectives.__version__


@pytest.mark.parametrize(("module", "extra"), [("recipes", "train"), ("compat/torchrl", "compat")])
def test_what_needs_one_release_of_torchrl_names_its_extra(module, extra, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.10.1")
    with pytest.raises(
        ImportError, match=f'needs TorchRL 0.15, but 0.10.1 is installed. The "{extra}" extra'
    ):
        runpy.run_path(str(PACKAGE / module / "__init__.py"))
