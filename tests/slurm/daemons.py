"""A private SLURM cluster on loopback: two nodes with stand-ins for GPUs, run by this user."""

import getpass
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support import require_program

PATIENCE = 600
NODES, GPUS = ("node1", "node2"), 16
_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
# A busy machine must not look like a dead one.
KillWait=300
MessageTimeout=100
BatchStartTimeout=300
MinJobAge=3600
PartitionName=all Nodes=ALL Default=YES
"""
_NODE = "NodeName={} NodeHostname={} NodeAddr=127.0.0.1 Port={} CPUs=128 Gres=gpu:{}\n"


def wait_for(condition, describe):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(1)
    return found


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        # Nothing of a cluster that the tests themselves run on may leak in.
        own = {
            k: v for k, v in os.environ.items() if not re.match("S(LURM|BATCH|CANCEL|QUEUE)_", k)
        }
        self.environment = own | {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *words, cwd=None, **variables):
        done = subprocess.run(
            [str(word) for word in words],
            env=self.environment | variables,
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def logs(self):
        return "".join(log.read_text() for log in self.folder.glob("*.log"))

    def empty(self):
        self.run("scancel", "--partition=all", "--state=PENDING")
        self.run("scancel", "--partition=all", "--signal=KILL", "--full")
        wait_for(lambda: not self.run("squeue", "--noheader"), self.logs)


def _daemon(name):
    return require_program(name, f"/usr/sbin/{name}")


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _configure(folder):
    host = socket.gethostname()
    if not socket.gethostbyname(host).startswith("127."):
        pytest.skip(f"SLURM listens at the address of {host}, which is not loopback")
    port, *ports = _free_ports(1 + len(NODES))
    host = host.partition(".")[0]
    config = _CONFIG.format(host=host, port=port, user=getpass.getuser(), folder=folder)
    config += "".join(_NODE.format(n, host, p, GPUS) for n, p in zip(NODES, ports, strict=True))
    (folder / "slurm.conf").write_text(config)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
    for index in range(GPUS):
        (folder / f"gpu{index}").symlink_to(os.devnull)
    for name in ("state", *NODES):
        (folder / name).mkdir()
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)


@contextmanager
def running_cluster():
    munged, slurmctld, slurmd = map(_daemon, ("munged", "slurmctld", "slurmd"))
    require_program("sbatch")
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="slurm"))  # short, since it holds sockets
        stack.callback(shutil.rmtree, folder)
        _configure(folder)
        cluster = Cluster(folder)

        def start(name, *words):
            log = stack.enter_context(open(folder / f"{name}.log", "w"))
            daemon = subprocess.Popen(words, env=cluster.environment, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        start("munged", munged, "--foreground", "--force", *options)
        wait_for((folder / "munge.socket").exists, cluster.logs)
        start("slurmctld", slurmctld, "-D")
        for node in NODES:  # their many ranks must not starve the tests that run meanwhile
            start(node, "nice", slurmd, "-D", "-N", node)
        idle = ("sinfo", "--noheader", "--Node", "--format=%T")
        wait_for(lambda: cluster.run(*idle).split() == ["idle"] * len(NODES), cluster.logs)
        stack.callback(cluster.empty)
        yield cluster
