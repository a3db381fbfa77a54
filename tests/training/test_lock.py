"""One job at a time in a folder, and a dead job blocks nobody."""

import errno
import os
import subprocess
import sys
import threading

import pytest

from openfold.cli.main import run_command
from openfold.errors import InputError
from openfold.training import train as train_plan
from openfold.training import trainer
from openfold.training.storage import lock, run_folder
from openfold.training.storage.run_folder import RunFolder
from tests.training.jobs import Job, command, train
from tests.training.scripts import plan

HOLDER = """
import runpy, sys, pathlib
with runpy.run_path(sys.argv[1])["locked"](pathlib.Path(sys.argv[2])):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def holder(tmp_path):
    """Another process holds tmp_path until its input ends."""
    words = [sys.executable, "-c", HOLDER, lock.__file__, tmp_path / ".lock"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process
        process.kill()


@pytest.fixture(params=["locks within a node", "no locks"])
def shared_file_system(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if request.param == "no locks":
        monkeypatch.setattr(lock.fcntl, "lockf", refuse)
    monkeypatch.setattr(lock, "_POLL_SECONDS", 0.01)


@pytest.mark.slow
def test_the_folder_is_held_before_the_data_are_scanned(tmp_path, monkeypatch):
    arguments, scan, rivals = command(tmp_path / "run", "--max_steps", 1), trainer.ChainSet, []

    def slow_scan(*given):
        rivals.append(Job(arguments, ranks=1).wait(1))
        return scan(*given)

    monkeypatch.setattr(trainer, "ChainSet", slow_scan)
    assert run_command("train", arguments) == 0
    assert "Another job is training" in rivals[0].output
    assert f"process {os.getpid()})" in rivals[0].output


@pytest.mark.slow
def test_a_job_that_another_has_overtaken_since_its_plan_replaces_nothing(tmp_path):
    folder, auto = tmp_path / "run", {"resume_from_ckpt": "auto", "max_steps": 9}
    late = [plan(folder), plan(folder, **auto)]
    train(folder, "--max_steps", 1)
    late += [plan(folder, **auto), plan(folder, resume_from_ckpt=folder / "checkpoints/last.ckpt")]
    train(folder, "--max_steps", 2, "--resume_from_ckpt", "auto")
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for each, why in zip(late, ["already holds a run"] * 2 + ["reached step 2"] * 2, strict=True):
        with pytest.raises(InputError, match=why):
            train_plan(each)
    assert files == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_killed_job_blocks_nobody(tmp_path, holder, monkeypatch):
    monkeypatch.delattr(lock, "_watch")  # on one node there is nothing to wait for
    with pytest.raises(InputError, match=f"process {holder.pid}"), RunFolder(tmp_path).claimed():
        pass
    holder.kill()
    holder.wait()
    assert os.listdir(tmp_path) == [".lock"]
    with RunFolder(tmp_path).claimed():
        assert f" {os.getpid()} " in (tmp_path / ".lock").read_text()
    assert os.listdir(tmp_path) == []


def test_a_requeued_job_waits_for_its_former_self(tmp_path, holder, monkeypatch):
    monkeypatch.setattr(run_folder, "is_requeued", lambda: True)
    monkeypatch.setattr(lock.time, "sleep", lambda _: holder.stdin.close() or holder.wait())
    with RunFolder(tmp_path).claimed():
        assert holder.returncode == 0


def test_two_runs_of_one_process_cannot_share_a_folder_through_a_link(tmp_path):
    (tmp_path / "link").symlink_to("run")
    refused = pytest.raises(InputError, match="Another job")
    with RunFolder(tmp_path / "run").claimed(), refused, RunFolder(tmp_path / "link").claimed():
        pass


def test_a_job_on_another_node_holds_the_folder_while_it_lives(
    tmp_path, shared_file_system, monkeypatch
):
    path, done = tmp_path / ".lock", threading.Event()
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.01)
    with open(path, "w+b", buffering=0) as stream, monkeypatch.context() as patch:
        patch.setattr(lock.socket, "gethostname", lambda: "far" if _is_rival() else "near")
        stream.write(b"far 1 0\n")
        rival = threading.Thread(target=lock._beat, args=(stream, done))
        rival.start()
        try:
            with pytest.raises(InputError, match="on far, process"), lock.locked(path):
                pass
        finally:
            done.set()
            rival.join()
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.05)
    with lock.locked(path):
        assert not path.read_text().startswith("far ")


def _is_rival():
    return threading.current_thread() is not threading.main_thread()
