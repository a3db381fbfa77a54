import argparse
import subprocess
import sys

import pytest

from openfold.cli.flags.common import byte_size
from openfold.cli.main import COMMANDS, main
from tests.support import REPOSITORY

HEAVY = ["pytorch_lightning", "deepspeed", "openmm", "matplotlib", "triton"]


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, text=True, check=True
    )
    return set(done.stderr.split())


def test_help_lists_every_command_and_loads_nothing_heavy(capsys):
    assert main(["--help"]) == 0
    overview = capsys.readouterr().out
    assert all(f"  {name} " in overview for name in COMMANDS)
    loaded = modules_after(
        "import contextlib\nfrom openfold.cli.main import COMMANDS, main\n"
        "for name in COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([name, '--help'])"
    )
    commands = {name.rpartition(".")[2] for name in loaded if name.startswith("openfold.cli.")}
    assert {name.replace("-", "_") for name in COMMANDS} <= commands
    assert not loaded & {"torch", "scipy", *HEAVY}


@pytest.mark.slow
def test_the_model_imports_no_trainer():
    loaded = modules_after("import openfold.model.model")
    assert "torch" in loaded and not loaded.intersection(HEAVY)


def test_a_misspelt_command(capsys):
    assert main(["trian"]) == 2
    assert "Did you mean 'train'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "size"), [("11GB", 11e9), ("1.5 gb", 1.5e9), ("80G", 80e9), ("2MiB", 2 << 20)]
)
def test_sizes(text, size):
    assert byte_size(text) == size


@pytest.mark.parametrize("text", ["", "0GB", "1,5GB", "-1GB", "11", "lots"])
def test_bad_sizes(text):
    with pytest.raises(argparse.ArgumentTypeError):
        byte_size(text)
