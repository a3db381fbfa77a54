"""Runs the real training command on the bundled example: in this process, or as real ranks.

Ranks are forked from a server that has imported torch, Lightning and DeepSpeed once.
"""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch

from openfold.cli.main import run_command
from openfold.resources import EXAMPLE_DIR, EXAMPLE_MAX_TEMPLATE_DATE
from openfold.training.ranks.cluster import free_port
from openfold.training.storage.run_folder import read_rows
from tests.support import MICRO_OVERRIDES

TIMEOUT = 300
# DeepSpeed imports Muon, and with it torch's compiler, when it checks an optimizer.
_PRELOADED = ["openfold.training.trainer", "deepspeed.runtime.zero.muon.muon_optimizer", __name__]
_PRELOADED += ["tests.training.warm_up"]
SETTINGS = MICRO_OVERRIDES | {
    "data.train.crop_size": 16,
    "data.data_module.data_loaders.num_workers": 0,
    "optimizer.warmup_steps": 3,
}
VALIDATION = [
    *("--val_data_dir", EXAMPLE_DIR / "val_mmcif"),
    *("--val_alignment_dir", EXAMPLE_DIR / "val_alignments"),
]
ZERO = {
    "zero1": {"stage": 1},
    "zero2": {"stage": 2, "reduce_bucket_size": 2000},  # many buckets, as in the full network
    "zero1_offload": {"stage": 1, "offload_optimizer": {"device": "cpu"}},
    "zero2_offload": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}


def as_flags(settings):
    return [word for key, v in settings.items() for word in ("--set", f"{key}={json.dumps(v)}")]


def positionals(folder):
    data = [EXAMPLE_DIR / name for name in ("mmcif", "alignments", "template_mmcif")]
    return [*data, folder, EXAMPLE_MAX_TEMPLATE_DATE]


def command(folder, *flags, settings=None, preset="tiny", precision="32", unset=()):
    """Arguments that train the micro network. Later flags override earlier ones."""
    settings = {k: v for k, v in (SETTINGS | (settings or {})).items() if k not in unset}
    common = ["--config_preset", preset, "--accelerator", "cpu", "--log_every_n_steps", 1]
    common += ["--precision", precision] if precision else []
    words = [*positionals(folder), *common, *as_flags(settings), *flags]
    return [str(word) for word in words]


def strategy_flags(strategy, folder):
    if strategy not in ZERO:
        return []
    path = Path(folder) / f"{strategy}.json"
    path.write_text(json.dumps({"zero_optimization": ZERO[strategy]}))
    return ["--deepspeed_config_path", path]


class Run:
    """A run's folder, as a test reads it."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def checkpoint(self, name="last.ckpt"):
        return torch.load(self.folder / "checkpoints" / name, weights_only=True)

    def column(self, name):
        return [row[name] for row in read_rows(self.folder / "metrics.jsonl") if name in row]

    def steps_with(self, name):
        return [row["step"] for row in read_rows(self.folder / "metrics.jsonl") if name in row]

    def config(self):
        return json.loads((self.folder / "config.json").read_text())


def train(folder, *flags, **options):
    assert run_command("train", command(folder, *flags, **options)) == 0
    return Run(folder)


def torchrun_environment(rank, count):
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}


def _rank_main(name, arguments, environment, log, prepare, rank):
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(1)
    with open(log, "w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    if prepare:
        prepare(rank)
    sys.exit(run_command(name, arguments))


class Job(Run):
    """Ranks that are running. `prepare(rank)` runs in each before the command does."""

    def __init__(
        self,
        arguments,
        ranks=2,
        prepare=None,
        environment=torchrun_environment,
        name="train",
        folder=None,
    ):
        super().__init__(folder or arguments[3])
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "OMP_NUM_THREADS": 1}
        self.logs = [self.folder.with_name(f"{self.folder.name}.{r}.log") for r in range(ranks)]
        self.processes = []
        for rank, log in enumerate(self.logs):
            variables = {**os.environ, **meeting, **environment(rank, ranks)}
            variables = {key: str(value) for key, value in variables.items()}
            process = context.Process(
                target=_rank_main, args=(name, arguments, variables, log, prepare, rank)
            )
            process.start()
            self.processes.append(process)

    @property
    def output(self):
        return "".join(log.read_text() for log in self.logs if log.exists())

    def wait(self, *statuses):
        """Wait for these exit statuses (default: all 0). A rank that hangs is killed."""
        deadline = time.monotonic() + TIMEOUT
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
        found = [process.exitcode for process in self.processes]
        self.kill()
        assert found == (list(statuses) or [0] * len(found)), self.output
        return self

    def kill(self):
        for process in self.processes:
            if process.is_alive():
                process.kill()
                process.join()


def train_with(strategy, folder, *flags, prepare=None, **options):
    """Train at a global batch of 2, however the strategy splits it, in processes of its own."""
    split = {"single": ["--batch_size", 2], "accumulate": ["--accumulate_grad_batches", 2]}
    extra = [*split.get(strategy, []), *strategy_flags(strategy, folder.parent)]
    arguments = command(folder, *extra, *flags, **options)
    return Job(arguments, 1 if strategy in split else 2, prepare)


def wait_until(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)


def learned_state(checkpoint):
    """Every tensor that training changes, by part."""
    return {
        "weights": {k.removeprefix("model."): v for k, v in checkpoint["state_dict"].items()},
        "ema": checkpoint["ema"]["params"],
        **checkpoint["adam"],
    }


def assert_identical(first, second):
    for part in ("global_step", "loss_scaler"):
        assert first[part] == second[part]
    assert first["progress"]["updates"] == second["progress"]["updates"]
    torch.testing.assert_close(learned_state(first), learned_state(second), rtol=0, atol=0)


def relative_error(found, expected, origin=None):
    """Over all tensors of two state dicts together, relative to the distance from `origin`."""
    assert found.keys() == expected.keys()

    def flat(state):
        return torch.cat([state[name].flatten() for name in expected]).double()

    scale = flat(expected) - (flat(origin) if origin else 0)
    return ((flat(found) - flat(expected)).norm() / scale.norm()).item()
