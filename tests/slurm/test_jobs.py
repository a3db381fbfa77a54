"""The shipped scripts under real SLURM. The scenarios mostly wait, so they run side by side."""

import os
import re
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from openfold.training.ranks.cluster import free_port
from tests.slurm.daemons import running_cluster, wait_for
from tests.support import REPOSITORY
from tests.training.jobs import Job, Run, assert_identical, command

STEPS = ("--max_steps", 5)
SCRIPT = "scripts/slurm/train.sbatch"
ONE_TASK = ("--nodes=1", "--ntasks-per-node=1", "--gpus-per-node=1")
TWO_NODES = ("--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=1")
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}
# Without the collector, the imports are faster.
_GATED_SCRIPT = "import gc\ngc.disable()\nfrom tests.slurm.gates import main\nmain()\n"


class Scene:
    """A checkout of its own, in which jobs are submitted and steered."""

    def __init__(self, cluster, root):
        self.cluster, self.root, self.run = cluster, root, Run(root / "my $run")
        root.mkdir()
        for name in ("openfold", "scripts", "tests"):
            (root / name).symlink_to(REPOSITORY / name)
        (root / "train_openfold.py").write_text(_GATED_SCRIPT)

    def call(self, *words):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        variables = {"PATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        # The nodes' names are no hosts, and the ids of jobs are those of any other new cluster.
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        return self.cluster.run(*words, cwd=self.root, **variables)

    def submit(self, *words):
        return self.call("sbatch", "--parsable", *words).strip()

    @property
    def log(self):
        return "".join(path.read_text() for path in sorted(self.root.glob("slurm-*.out")))

    def mark(self, name):
        return Path(f"{self.run.folder}.{name}")

    def close(self, *gates):
        self.run.folder.parent.mkdir(exist_ok=True)
        for gate in gates:
            self.mark(gate).touch()

    def until(self, job, condition):
        def holds():
            has_ended = self.cluster.show(job)["JobState"] in ENDED
            found = condition()
            assert found or not has_ended, "the job has ended"
            return found

        wait_for(holds, lambda: "timed out")

    def waiting_at(self, job, step, ranks):
        """The ranks' process ids, once all have come to that step."""
        marks = [self.mark(f"at{step}.{rank}") for rank in range(ranks)]
        self.until(job, lambda: all(mark.exists() and mark.read_text() for mark in marks))
        return [int(mark.read_text()) for mark in marks]

    def run_out_of_time(self, job, limit="TimeLimit=4"):
        self.call("scontrol", "update", f"JobId={job}", limit)

    def release(self, job):
        """SLURM would hold a requeued job for two minutes."""
        self.until(job, lambda: self.cluster.show(job)["JobState"] == "PENDING")
        time.sleep(2)  # it refuses to start a job in the second in which it ended
        self.call("scontrol", "update", f"JobId={job}", "TimeLimit=60", "StartTime=now")

    def end_of(self, job):
        self.until(job, lambda: self.cluster.show(job)["JobState"] in ENDED)
        record = self.cluster.show(job)
        return record["JobState"], int(record["Restarts"])


def two_nodes_lose_a_rank_and_run_out_of_time(scene, unbroken):
    scene.close("gate2", "gate4")
    job = scene.submit(*TWO_NODES, SCRIPT, *command(scene.run.folder, *STEPS))
    os.kill(scene.waiting_at(job, 2, ranks=2)[1], signal.SIGKILL)
    scene.mark("gate2").unlink()
    scene.waiting_at(job, 4, ranks=2)
    scene.run_out_of_time(job)
    scene.release(job)
    assert scene.end_of(job) == ("COMPLETED", 1)
    story = ["No sign of life from rank 1 on node2", "Retry 1 of 3", "at step 1"]
    story += ["Stopped by SIGUSR1 at step 4", f"Requeued SLURM job {job}", "Finished at step 5"]
    assert re.search(".*".join(story), scene.log, re.DOTALL)
    assert re.search(r"^[\d-]{10} [\d:]{8} Step 5/5.*slowest: rank \d on node\d", scene.log, re.M)
    assert_identical(scene.run.checkpoint(), unbroken(2).checkpoint())


def a_task_of_an_array_hangs_at_the_limit_and_is_requeued_alone(scene, unbroken):
    """The last task has the array's own id, so requeueing that id would take the first along."""
    lines = (REPOSITORY / SCRIPT).read_text()
    idle = "[[ $SLURM_ARRAY_TASK_ID == 1 ]] && exec sleep 3600\nset -euo pipefail\n"
    (scene.root / "array.sbatch").write_text(lines.replace("set -euo pipefail\n", idle))
    scene.close("gate2", "hang4")
    arguments = command(scene.run.folder, *STEPS, "--checkpoint_every_n_steps", 1)
    array = scene.submit(*ONE_TASK, "--array=1-2", "array.sbatch", *arguments)
    scene.waiting_at(job := f"{array}_2", 2, ranks=1)
    scene.run_out_of_time(job)
    scene.release(job)

    (hung,) = scene.waiting_at(job, 4, ranks=1)
    scene.run_out_of_time(job, "EndTime=now+1")
    scene.until(job, lambda: scene.log.count(f"Requeued SLURM job {job}.") == 2)
    os.kill(hung, signal.SIGKILL)  # as SLURM does after KillWait
    scene.mark("hang4").unlink()
    scene.release(job)
    assert scene.end_of(job) == ("COMPLETED", 2)
    assert "Stopped by SIGUSR1 at step 2" in scene.log and "Retry" not in scene.log
    other = scene.cluster.show(f"{array}_1")
    assert (other["JobState"], other["Restarts"]) == ("RUNNING", "0")
    assert_identical(scene.run.checkpoint(), unbroken(1).checkpoint())


def scancel_leaves_a_checkpoint_and_no_requeue(scene, unbroken):
    scene.close("gate2")
    shape = ("--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=2")
    job = scene.submit(*shape, SCRIPT, *command(scene.run.folder, *STEPS))
    scene.waiting_at(job, 2, ranks=2)
    scene.call("scancel", job)
    assert scene.end_of(job) == ("CANCELLED", 0)
    assert scene.run.checkpoint()["global_step"] == 2
    assert "Stopped by SIGTERM at step 2" in scene.log and "Retry" not in scene.log


def the_recipes_second_stage_waits_through_a_requeue(scene, unbroken):
    arguments = command(scene.run.folder, "--max_steps", 2, "--global_batch_size", 1)
    root, scene.run = scene.run.folder, Run(scene.run.folder / "initial")
    scene.close("gate1")
    said = scene.call("bash", "scripts/train_alphafold2.sh", *ONE_TASK, *arguments)
    first, second = re.findall(r"^Job (\d+)", said, re.MULTILINE)
    scene.waiting_at(first, 1, ranks=1)
    scene.run_out_of_time(first)
    scene.release(first)
    assert [scene.end_of(job) for job in (first, second)] == [("COMPLETED", 1), ("COMPLETED", 0)]
    assert scene.run.checkpoint()["global_step"] == 2
    began_with = load_file(root / "finetuning/checkpoints/start.safetensors")
    assert_close(began_with, load_file(root / "initial/weights.safetensors"), rtol=0, atol=0)


def two_torchrun_agents_pass_the_time_limit_on(scene, unbroken):
    """The signal comes in the last step, so the job need not run again."""
    (scene.root / "torchrun.sbatch").write_text(
        "#!/bin/bash\nexport TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280\n"
        "srun bash -c 'exec torchrun --nnodes=2 --nproc-per-node=1 --node-rank=$SLURM_NODEID "
        "--master-addr=$MASTER_ADDR --master-port=$MASTER_PORT "
        '--signals-to-handle=SIGTERM,SIGINT,SIGUSR1 train_openfold.py "$@"\' - "$@"\n'
    )
    scene.close("gate5")
    options = (*TWO_NODES, "--time=60", "--signal=USR1@300", "--requeue")
    job = scene.submit(*options, "torchrun.sbatch", *command(scene.run.folder, *STEPS))
    scene.waiting_at(job, 5, ranks=2)
    scene.run_out_of_time(job)
    scene.until(job, lambda: scene.cluster.show(job)["JobState"] == "PENDING")
    scene.call("scancel", job)
    assert "torchrun kills its workers 280 s after" in scene.log
    assert "does not pass SIGUSR1" not in scene.log
    assert_identical(scene.run.checkpoint(), unbroken(2).checkpoint())


def a_frozen_rank_is_named_ended_and_retried(scene, unbroken):
    scene.close("gate5")
    job = scene.submit(*TWO_NODES, SCRIPT, *command(scene.run.folder, *STEPS, "--rank_timeout", 90))
    os.kill(scene.waiting_at(job, 5, ranks=2)[1], signal.SIGSTOP)
    scene.mark("gate5").unlink()
    assert scene.end_of(job) == ("COMPLETED", 0)
    story = ["warning: No sign of life from rank 1 on node2", "within 90 s", "Retry 1 of 3"]
    assert re.search(".*".join(story), scene.log, re.DOTALL)
    assert_identical(scene.run.checkpoint(), unbroken(2).checkpoint())


def the_doctor_checks_both_nodes(scene, unbroken):
    said = scene.call("srun", *TWO_NODES, "python", "-m", "openfold", "doctor", "--job_only")
    assert re.search(r"rank 0 +node1.*rank 1 +node2.*GB/s.*the same folder", said, re.DOTALL)


SCENARIOS = [two_nodes_lose_a_rank_and_run_out_of_time, scancel_leaves_a_checkpoint_and_no_requeue]
if os.environ.get("OPENFOLD_TEST_ALL_JOBS"):  # each rank that starts costs an import of torch
    SCENARIOS += [
        a_task_of_an_array_hangs_at_the_limit_and_is_requeued_alone,
        the_recipes_second_stage_waits_through_a_requeue,
        two_torchrun_agents_pass_the_time_limit_on,
        a_frozen_rank_is_named_ended_and_retried,
        the_doctor_checks_both_nodes,
    ]


@pytest.mark.slow
def test_jobs_under_real_slurm(tmp_path):
    """One test, since pytest-xdist would give each of several its own cluster and its own wait."""
    with running_cluster() as cluster, ThreadPoolExecutor(len(SCENARIOS)) as pool:
        forking = threading.Lock()

        @cache
        def trained(ranks):
            return Job(command(tmp_path / f"unbroken{ranks}", *STEPS), ranks).wait()

        def unbroken(ranks):
            with forking:
                return trained(ranks)

        scenes = [Scene(cluster, tmp_path / str(index)) for index in range(len(SCENARIOS))]
        plays = [pool.submit(*each, unbroken) for each in zip(SCENARIOS, scenes, strict=True)]
        unbroken(2)  # while the jobs wait
        failures = [
            "".join(traceback.format_exception(error)) + scene.log
            for scene, play in zip(scenes, plays, strict=True)
            if (error := play.exception())
        ]
    assert not failures, "\n\n".join(failures)
