"""What is too large is refused by name, before torch is loaded and in little memory."""

import gzip
import json
import re
import subprocess
import sys

import pytest

from openfold.cli.main import run_command
from openfold.config import model_config
from openfold.errors import InputError
from openfold.settings.overrides import apply_overrides
from tests.support import REPOSITORY

LONG_NUMBER = "9" * 5000
FILE_FLAGS = ("--experiment_config_json", "--deepspeed_config_path")


def refusal(capsys, *flags):
    assert run_command("train", ["--example", *map(str, flags)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert len(line) < 500
    return line


@pytest.mark.parametrize("flag", FILE_FLAGS)
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{" + " " * (1 << 20) + "}", "limit of 1,048,576 bytes"),
        (f'{{"train_batch_size": {LONG_NUMBER}}}', "limit of 4,300 digits"),
        ('{"a": ' * 17 + "1" + "}" * 17, "more than 16 deep"),
        ('{"flops_profiler": ' + "[" * 500 + "]" * 500 + "}", "more than 16 deep"),
        ("[" * 100_000, "nested too deeply"),
        (json.dumps({f"k{n}": 1 for n in range(5001)}), "limit of (5,000|200)"),
    ],
    ids=["bytes", "digits", "objects", "lists", "stack", "keys"],
)
def test_files(tmp_path, capsys, flag, text, cause):
    (path := tmp_path / "big.json").write_text(text)
    assert re.search(rf"big\.json: .*{cause}", refusal(capsys, flag, path))


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--set", f"data.train.crop_size={LONG_NUMBER}", "crop_size: .*4,300 digits"),
        ("--set", f"relax.exclude_residues=[{LONG_NUMBER}]", "4,300 digits"),
        ("--set", f"optimizer.learning_rate={'9' * 400}", "over 40 digits"),
        ("--set", f"optimizer.warmup_steps={2**63}", "beyond the limit"),
        ("--set", "data.train.crop_size=100001", "limit of 100,000"),
        ("--set", "model.evoformer_stack.no_blocks=1e9", "limit of 1,024"),
        ("--set", "finetune.freeze=" + "[" * 20_000, "more than 16 deep"),
        ("--set", "finetune.freeze=" + "[" * 500 + "]" * 500, "more than 16 deep"),
        ("--set", "data=" + '{"a":' * 500 + "1" + "}" * 500, "more than 16 deep"),
        ("--set", "a." * 20_000 + "b=1", "more than 16 deep"),
        ("--set", "preset=" + "a" * 70_000, "65,536 characters"),
        ("--max_steps", "9" * 400, "--max_steps is a number of over 40 digits"),
        ("--batch_size", "1000000", "--batch_size .* limit of 100,000"),
        ("--devices", "1000000", "--devices .* limit of 1,024"),
        ("--seed", str(2**64), "--seed .* beyond the limit"),
        ("--learning_rate", LONG_NUMBER, "finite"),
    ],
    ids=lambda text: text[:30],
)
def test_flags(capsys, flag, value, cause):
    assert re.search(cause, refusal(capsys, flag, value))


def test_the_limits_hold_in_python():
    with pytest.raises(InputError, match="limit of 16,384"):
        apply_overrides(model_config("tiny"), {"globals.c_z": 10**5000})
    endless = {}
    endless["data"] = endless
    with pytest.raises(InputError, match="more than 16 deep"):
        apply_overrides(model_config("tiny"), endless)


def test_a_packed_file_or_a_misspelt_key_is_refused_without_torch_or_memory(tmp_path):
    (path := tmp_path / "config.json.gz").write_bytes(gzip.compress(b" " * (1 << 20)) * 2000)
    script = f"""
import resource, sys
from openfold.cli.main import main
resource.setrlimit(resource.RLIMIT_DATA, (200_000_000, 200_000_000))
for command in (["train", "--example"], ["plan"]):
    for flag in {FILE_FLAGS}:
        assert main([*command, flag, sys.argv[1]]) == 1
    assert main([*command, "--set", "ema.decai=0.5"]) == 1
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", script, path]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("over the limit of 1,048,576 bytes") == 4
    assert done.stderr.count("Did you mean 'ema.decay'") == 2
