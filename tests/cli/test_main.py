import argparse
import io
import os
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


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [["--help"], ["plan", "--help"], ["plan"]])
def test_a_reader_that_has_had_enough_ends_a_command_quietly(arguments, unbuffered):
    script = (
        "import sys\nfrom openfold.cli import main\nfrom openfold.cli.checks import plan\n"
        "plan.run = lambda args: print('a table')\nsys.exit(main.main())"
    )
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as unread:
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments],
            cwd=REPOSITORY,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            stdout=unread,
            stderr=subprocess.PIPE,
        )
    assert done.stderr == b""
    assert done.returncode == 141 or (arguments, done.returncode) == (["plan", "--help"], 0)


def test_any_other_broken_pipe_is_an_error(monkeypatch, capsys):
    def run(args):
        raise BrokenPipeError("a worker has gone")

    monkeypatch.setattr("openfold.cli.checks.plan.run", run)
    assert main(["plan"]) == 1
    assert "a worker has gone" in capsys.readouterr().err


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


def test_a_letter_that_the_locale_lacks_is_escaped(monkeypatch):
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    monkeypatch.setattr("openfold.cli.checks.plan.run", lambda args: print("lDDT-Cα") or 0)
    assert main(["plan"]) == 0
    assert written.getvalue() == b"lDDT-C\\u03b1\n"
