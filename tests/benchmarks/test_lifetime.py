"""A benchmark that is killed leaves no process behind."""

import os
import select
import signal
import subprocess
import sys

import pytest

from tests.support import REPOSITORY

# Each starts a process, which writes its id to the named pipe $TOLD and then waits.
SCRIPT = """
import os, sys, time

def wait(*_):
    with open(os.environ["TOLD"], "w") as told:
        print(os.getpid(), file=told, flush=True)
        time.sleep(600)

if __name__ == "__main__" and sys.argv[1] == "wait":
    wait()
elif __name__ == "__main__" and sys.argv[1] == "data":
    from openfold.benchmarks.data.run import _python

    _python("starter", "wait", environment={})
elif __name__ == "__main__":
    from openfold.benchmarks.case import Case
    from openfold.benchmarks.compare import _alone

    _alone(Case("block", 8, 4, 1, precision="32", device="cpu", threads=1), wait)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the data benchmark needs Linux")
@pytest.mark.parametrize("kind", ["network", "data"])
def test_the_worker_of_a_killed_benchmark_ends(tmp_path, kind):
    (tmp_path / "starter.py").write_text(SCRIPT)
    os.mkfifo(told := tmp_path / "told")
    environment = os.environ | {"TOLD": str(told), "PYTHONPATH": f"{tmp_path}:{REPOSITORY}"}
    with (
        open(os.open(told, os.O_RDONLY | os.O_NONBLOCK)) as listening,
        subprocess.Popen([sys.executable, tmp_path / "starter.py", kind], env=environment) as job,
    ):
        has_started = select.select([listening], [], [], 120)[0]
        job.kill()
        assert has_started
        worker = int(listening.readline())
        has_ended = select.select([listening], [], [], 60)[0]  # its end of the pipe has closed
        if not has_ended:
            os.kill(worker, signal.SIGKILL)
        assert has_ended
