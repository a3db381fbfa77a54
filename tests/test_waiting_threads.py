"""Threads that wait must soon give up their core, since another process may have taken one."""

import os
import subprocess
import sys

import pytest

from tests.support import REPOSITORY

SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")


def output_of(code, **variables):
    env = {name: value for name, value in os.environ.items() if name not in SETTINGS} | variables
    words = [sys.executable, "-c", code]
    done = subprocess.run(words, env=env, cwd=REPOSITORY, capture_output=True, check=True)
    return (done.stdout + done.stderr).decode()


def test_torchs_own_openmp_takes_the_setting():
    said = output_of("import train_openfold, torch; torch.rand(9)", OMP_DISPLAY_ENV="VERBOSE")
    assert "GOMP_SPINCOUNT = '1000'" in said or "KMP_BLOCKTIME='0" in said  # GNU's, or LLVM's


@pytest.mark.parametrize("name", SETTINGS)
def test_a_users_own_setting_stands_alone(name):
    said = output_of(
        f"import openfold, os; print(*{set(SETTINGS)} & {{*os.environ}})", **{name: "5"}
    )
    assert said.split() == [name]
