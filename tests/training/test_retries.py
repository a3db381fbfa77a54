"""The supervisor of a batch job, around a command that follows a script."""

import signal

import pytest

from openfold.cli.supervise import main
from tests.training.jobs import positionals

# The first argument has a word for each attempt: a status, with "s" before it to save first.
COMMAND = """
read -ra plan <<< "$1"; mkdir -p "$2/checkpoints"; cd "$2"
echo "${OPENFOLD_IS_RETRY:-0}" >> attempts
count=$(wc -l < attempts); now=${plan[count - 1]}
[[ $now == s* ]] && touch -t "2001010100$((10 + count))" checkpoints/last.ckpt
[[ $now == *kill ]] && kill -KILL $$
[[ $now == *warned ]] && { trap 'exit 7' USR1; kill -USR1 $PPID; while sleep 0.1; do :; done; }
exit "${now#s}"
"""


@pytest.fixture
def supervise(tmp_path, scontrol, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "42")

    def run(plan, retries=3):
        options = ["--retries", str(retries), "--output_dir", str(tmp_path / "a $run")]
        status = main([*options, "bash", "-c", COMMAND, "-", plan, options[-1]])
        return status, "".join((tmp_path / "a $run/attempts").read_text().split())

    return run


@pytest.mark.parametrize(
    ("plan", "status", "attempts", "said"),
    [
        ("s0", 0, "0", ""),
        ("skill s1 s0", 0, "011", "Retry 2 of 3"),
        ("1 s1 0", 0, "001", "Retry 2 of 3"),
        ("s1 kill", 128 + signal.SIGKILL, "01", "this retry saved no checkpoint"),
        ("1 1", 1, "00", "this retry saved no checkpoint"),
        ("s1 s1 s1 s5", 5, "0111", "no retry is left of 3"),
        ("s143", 143, "0", ""),
        ("s130", 130, "0", ""),
        ("swarned", 7, "0", ""),
    ],
)
def test_a_failure_is_retried_while_that_helps(
    plan, status, attempts, said, supervise, scontrol, caplog
):
    assert supervise(plan) == (status, attempts)
    assert said in caplog.text and bool(said) == bool(caplog.text)
    assert scontrol.requeued() == []


@pytest.mark.parametrize(
    ("plan", "state", "reason", "requeued"),
    [
        ("s1", "COMPLETING", "None", []),  # cancelled, or requeued by the first rank
        ("s138", "COMPLETING", "None", []),
        ("skill", "COMPLETING", "TimeLimit", ["42"]),
        ("kill", "COMPLETING", "TimeLimit", []),
        ("s138", "RUNNING", "None", ["42"]),  # the warning hit ranks that were starting
        ("138", "RUNNING", "None", []),
    ],
)
def test_a_job_that_ends_is_not_retried(plan, state, reason, requeued, supervise, scontrol):
    scontrol.answer(state, reason)
    assert supervise(plan)[1] == "0"
    assert scontrol.requeued() == requeued


def test_retries_can_be_turned_off(supervise):
    assert supervise("s1", retries=0) == (1, "0")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--retries", "-1", "true"], "must be 0 or more"),
        ([], "give the command"),
        (["python", "mine.py"], "name it with --output_dir"),
        (["--output_dir", "run", "no-such-program"], "cannot run no-such-program"),
        (["false", "train_openfold.py", *positionals("run"), "--max_step=1"], "--max_step=1"),
    ],
)
def test_a_bad_command_is_refused(words, message, capsys):
    with pytest.raises(SystemExit):
        main([str(word) for word in words])
    assert message in capsys.readouterr().err
