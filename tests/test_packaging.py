"""What is declared is what is imported, and what is built holds everything."""

import ast
import functools
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from openfold.resources import EXAMPLE_DIR
from tests.support import REPOSITORY, require_module

SETUP = runpy.run_path(str(REPOSITORY / "setup.py"))
# Lightning imports these on our behalf.
LOGGERS = {"tensorboard", "wandb"}
# A benchmark times this against us if it is installed. It must never become a dependency.
PEERS = {"openfold3"}


_providers = functools.cache(packages_distributions)


def by_name(lines):
    return {canonicalize_name(item.name): item for item in map(Requirement, lines)}


def pins(file_name):
    lines = (REPOSITORY / file_name).read_text().splitlines()
    return by_name(line for line in lines if line and not line.startswith(("#", "-r ")))


def imported_distributions(paths):
    modules = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    providers = _providers()
    outside = modules - sys.stdlib_module_names - {"openfold", "tests"}
    return {canonicalize_name(providers.get(module, [module])[0]) for module in outside}


def test_declared_and_imported_dependencies_agree():
    sources = [*REPOSITORY.glob("*.py"), *REPOSITORY.glob("scripts/**/*.py")]
    sources += REPOSITORY.glob("openfold/**/*.py")
    sources.remove(REPOSITORY / "setup.py")
    extras = [line for lines in SETUP["EXTRAS"].values() for line in lines]
    declared = set(by_name(SETUP["REQUIRED"] + extras))
    benchmarks = set(REPOSITORY.glob("openfold/benchmarks/**/*.py"))
    imported = imported_distributions(set(sources) - benchmarks)
    imported |= imported_distributions(benchmarks) - PEERS
    assert imported - LOGGERS == declared - LOGGERS


def test_the_test_command_installs_what_the_tests_import():
    installed = {*pins("requirements.txt"), *pins("requirements-dev.txt")}
    assert imported_distributions(REPOSITORY.glob("tests/**/*.py")) <= installed


def test_every_dependency_is_pinned_within_its_range():
    pinned = pins("requirements.txt")
    assert all(re.fullmatch(r"==[\w.]+", str(pin.specifier)) for pin in pinned.values())
    required = by_name(SETUP["REQUIRED"])
    for name, requirement in required.items():
        (pin,) = pinned[name].specifier
        assert pin.version in requirement.specifier, name
        assert pinned[name].marker == requirement.marker, name
    assert "2.11.0" in required["torch"].specifier
    assert "triton" not in pinned, "CUDA builds of PyTorch choose their own"


@pytest.mark.parametrize("name", ["deepspeed", "pytorch-lightning", "torch"])
def test_a_dependency_whose_private_parts_we_use_is_bounded(name):
    (pin,) = pins("requirements.txt")[name].specifier
    major, minor = map(int, pin.version.split(".")[:2])
    assert f"{major}.{minor + 2}.0" not in by_name(SETUP["REQUIRED"])[name].specifier


def test_the_example_is_small():
    assert sum(path.stat().st_size for path in EXAMPLE_DIR.rglob("*")) < 1_500_000


def package_files(root):
    files = (path.relative_to(root) for path in (root / "openfold").rglob("*") if path.is_file())
    return {path.as_posix() for path in files}


@pytest.mark.slow
def test_the_wheel_built_from_the_sdist_is_pure_and_complete(tmp_path):
    require_module("build")
    source = tmp_path / "source"
    ignore = shutil.ignore_patterns("__pycache__", "params", ".*")
    shutil.copytree(REPOSITORY / "openfold", source / "openfold", ignore=ignore)
    for path in REPOSITORY.iterdir():
        if path.is_file():
            shutil.copy(path, source)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr

    (wheel,) = tmp_path.glob("openfold-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        (entry_points,) = (name for name in names if name.endswith("entry_points.txt"))
        assert b"openfold = openfold.cli.main:main" in archive.read(entry_points)
    metadata = {name for name in names if ".dist-info/" in name}
    assert names - metadata == package_files(source)
    assert "openfold/resources/example/mmcif/2gtl.cif" in names
    assert {"LICENSE", "NOTICE"} <= {name.rpartition("/")[2] for name in metadata}
    assert not [name for name in names if name.endswith((".so", ".c", ".cpp", ".cu"))]
    (sdist,) = tmp_path.glob("openfold-*.tar.gz")
    with tarfile.open(sdist) as archive:
        top_level = {name.partition("/")[2] for name in archive.getnames()}
    assert {"train_openfold.py", "deepspeed_config.json", "requirements.txt"} <= top_level
