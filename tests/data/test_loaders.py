"""The loaders on the bundled example, with real worker processes."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from dataclasses import replace
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pytest
import torch

from openfold.data.expand import expand
from openfold.data.loading import chain_set, pool, workers
from openfold.data.loading.loaders import ChainSet, train_loader, validation_loader
from openfold.data.sources import DataSource
from openfold.errors import InputError
from openfold.features import validate
from openfold.resources import EXAMPLE_DIR, EXAMPLE_MAX_TEMPLATE_DATE
from tests.support import REPOSITORY, micro_config

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and /proc")


def loader_config(multimer=False, **loading):
    settings = {"num_workers": 0} | loading
    prefix = "data.data_module.data_loaders."
    return micro_config(multimer, overrides={prefix + k: v for k, v in settings.items()})


def example_set(config, cache_dir=None, prefix=""):
    folders = (f"{prefix}mmcif", f"{prefix}alignments", "template_mmcif")
    paths = [EXAMPLE_DIR / folder for folder in folders]
    source = DataSource("train", *paths, EXAMPLE_MAX_TEMPLATE_DATE, cache_dir=cache_dir)
    return ChainSet(source, config)


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("features")


@pytest.fixture
def chains(cache_dir):
    return example_set(loader_config(), cache_dir)


def break_chains(chains, errors):
    """Make these chains fail when they are read, as a file that was damaged since the start."""
    load = chains.load

    def load_or_fail(item):
        if error := errors.get(chains.name(item)):
            raise error
        return load(item)

    chains.load = load_or_fail


def describe(compact):
    """For each sample, values that depend on all its draws and not on its padding."""
    tensors = compact.tensors
    return [
        (
            name,
            compact.passes,
            int(tensors["use_clamped_fape"][row]),
            *(
                int(tensors[key][row].sum())
                for key in ("residue_index", "masked_msa", "msa_tokens", "template_all_atom_mask")
            ),
        )
        for row, name in enumerate(compact.names)
    ]


def run(chains, steps, start=0, seed=0, ranks=1, accumulation=1, **loading):
    """The samples of each step, by slot."""
    config = loader_config(**loading)
    by_rank = []
    for rank in range(ranks):
        loader = train_loader(chains, None, config, seed, start, rank, ranks, accumulation)
        by_rank.append(list(islice(loader, steps * accumulation)))
        loader.close()
    result = {}
    for turn in zip(*by_rank, strict=True):
        for compact in turn:
            result.setdefault(compact.step, []).extend(describe(compact))
    return result


@pytest.mark.parametrize("bucket_by_length", [False, True])
def test_samples_do_not_depend_on_how_a_step_is_split(chains, bucket_by_length):
    break_chains(chains, {"2gtl_B": InputError("damaged")})
    options = {"bucket_by_length": bucket_by_length}
    whole = run(chains, 3, batch_size=4, **options)
    assert list(whole) == [0, 1, 2]
    assert len({sample for step in whole.values() for sample in step}) == 12
    assert run(chains, 3, ranks=2, accumulation=2, **options) == whole
    assert run(chains, 3, ranks=2, batch_size=2, **options) == whole
    assert run(chains, 1, start=2, accumulation=4, **options) == {2: whole[2]}
    assert run(chains, 1, seed=1, batch_size=4, **options)[0] != whole[0]


def test_workers_change_nothing_and_leave_the_global_generator_alone(chains):
    state, others = torch.get_rng_state(), multiprocessing.active_children()
    assert run(chains, 4, num_workers=2) == run(chains, 4)
    assert torch.equal(torch.get_rng_state(), state)
    assert set(multiprocessing.active_children()) <= set(others)


@pytest.mark.slow
def test_ranks_share_the_recycles_and_draw_their_own_clamps(chains):
    steps = run(chains, 100, ranks=2).values()
    passes, clamped = (np.array([[slot[i] for slot in step] for step in steps]) for i in (1, 2))
    assert (passes[:, 0] == passes[:, 1]).all()
    assert set(passes[:, 0]) == {1, 2}
    assert clamped.mean() == pytest.approx(0.9, abs=0.05)
    assert (clamped[:, 0] != clamped[:, 1]).mean() == pytest.approx(0.18, abs=0.09)


def test_the_distillation_set_takes_its_share(chains, cache_dir):
    config = loader_config(batch_size=40)
    other = example_set(config, cache_dir, prefix="val_")
    names = next(iter(train_loader(chains, other, config, seed=0))).names
    assert 24 <= names.count("2gtl_D") <= 36


@pytest.mark.parametrize(
    ("multimer", "weights"), [(False, [0.5, 0.75 / 2, 1 / 4, 1, 0.5]), (True, [1.75, 2])]
)
def test_weights_follow_length_and_cluster_size(monkeypatch, cache_dir, multimer, weights):
    config = loader_config(multimer)
    catalog = replace(
        example_set(config, cache_dir).catalog,
        lengths=np.array([100, 384, 900, 512, 256]),
        cluster_sizes=np.array([1, 2, 4, 1, 1]),
    )
    monkeypatch.setattr(chain_set, "build_catalog", lambda *_: catalog)
    assert example_set(config).weights.tolist() == weights


def test_a_bad_chain_is_replaced_counted_and_logged_once(chains, caplog):
    break_chains(chains, {"2gtl_A": InputError("a.cif: cut short"), "2hhb_B": InputError("odd")})
    loader = train_loader(chains, None, loader_config(batch_size=4), seed=0)
    with caplog.at_level(logging.WARNING):
        batches = list(islice(loader, 5))
    assert all(len(batch) == 4 for batch in batches)
    assert not {name for batch in batches for name in batch.names} & {"2gtl_A", "2hhb_B"}
    assert sum(batch.skipped for batch in batches) > 2
    assert sorted(caplog.messages) == [
        "Skipping 2gtl_A: a.cif: cut short",
        "Skipping 2hhb_B: odd",
    ]


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    "loader", [partial(train_loader, distillation=None, seed=0), validation_loader]
)
def test_a_bug_is_not_taken_for_a_bad_chain(chains, loader, num_workers):
    break_chains(chains, {"2hhb_B": KeyError("odd")})
    batches = loader(chains, config=loader_config(batch_size=4, num_workers=num_workers))
    with pytest.raises(KeyError, match="odd") as raised:
        list(islice(batches, 5))
    assert "the features of 2hhb_B" in "".join(traceback.format_exception(raised.value))
    batches.close()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_set_in_which_every_chain_fails_is_an_error(chains, num_workers):
    break_chains(chains, {chains.name(n): InputError("unreadable") for n in range(len(chains))})
    loader = train_loader(chains, None, loader_config(num_workers=num_workers), seed=0)
    with pytest.raises(InputError, match=r"^Nothing in .*mmcif .* all 5 .*: unreadable$"):
        next(iter(loader))


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 2), (2, 1), (2, 2), (7, 1)])
def test_validation_scores_each_good_chain_once(chains, ranks, batch_size):
    alone = {b.names[0]: describe(b)[0] for b in validation_loader(chains, loader_config())}
    del alone["2gtl_C"]
    break_chains(chains, {"2gtl_C": InputError("damaged")})
    config = loader_config(batch_size=batch_size)
    loaders = [validation_loader(chains, config, rank, ranks) for rank in range(ranks)]
    by_rank = [list(loader) for loader in loaders]
    assert len({*map(len, by_rank), *map(len, loaders)}) == 1
    batches = [batch for rank in by_rank for batch in rank]
    scored = [
        sample
        for batch in batches
        for sample, weight in zip(describe(batch), batch.weights, strict=True)
        if weight
    ]
    assert sorted(scored) == sorted(alone.values())
    assert sum(batch.skipped for batch in batches) == 1
    lengths = [batch.tensors["seq_length"][batch.weights > 0] for batch in batches]
    assert sorted(torch.cat(lengths).tolist()) == [141, 145, 146, 151]
    for batch in batches:
        validate(expand(batch, config))


def test_validation_workers_persist(chains):
    others = set(multiprocessing.active_children())
    loader = validation_loader(chains, loader_config(num_workers=2, batch_size=5))
    first = [describe(batch) for batch in loader]
    started = set(multiprocessing.active_children()) - others
    assert len(started) == 1  # there is only one batch
    assert [describe(batch) for batch in loader] == first
    assert set(multiprocessing.active_children()) - others == started
    loader.close()
    assert not any(worker.is_alive() for worker in started)


both_loaders = pytest.mark.parametrize(
    "loader", [partial(train_loader, distillation=None, seed=0), validation_loader]
)


@linux_only
@both_loaders
def test_killed_workers_are_replaced_and_no_batch_changes(chains, loader, caplog):
    expected = [describe(b) for b in islice(loader(chains, config=loader_config()), 12)]
    others = set(multiprocessing.active_children())
    batches = loader(chains, config=loader_config(num_workers=2))
    for _ in range(2):  # the second time, they have died between two passes
        found = []
        for batch in islice(batches, 12):
            found.append(describe(batch))
            if len(found) in (1, len(expected)):
                for worker in set(multiprocessing.active_children()) - others:
                    os.kill(worker.pid, signal.SIGKILL)
        assert found == expected
    batches.close()
    assert "A data worker was killed by SIGKILL" in caplog.text
    assert set(multiprocessing.active_children()) <= others


@linux_only
def test_a_worker_killed_in_the_middle_of_sending_blocks_nothing(chains, tmp_path, monkeypatch):
    trainer, send = os.getpid(), Connection._send

    def send_half_once(pipe, content):
        if os.getpid() != trainer and len(content) > 4 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            send(pipe, content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        send(pipe, content)

    monkeypatch.setattr(Connection, "_send", send_half_once)
    assert run(chains, 3, num_workers=2) == run(chains, 3)
    assert (tmp_path / "died").exists()


@linux_only
@both_loaders
def test_a_chain_that_kills_every_worker_is_named_in_the_end(chains, loader, caplog):
    load = chains.load

    def load_or_die(item):
        if chains.name(item) == "2hhb_B":
            os.kill(os.getpid(), signal.SIGKILL)
        return load(item)

    chains.load = load_or_die
    with pytest.raises(InputError, match=r"died 6 times.* SIGKILL .* delivered 2hhb_B\."):
        list(islice(loader(chains, config=loader_config(num_workers=1)), 50))
    assert caplog.text.count("Another takes its place") == pool.MOST_RESTARTS


def test_a_multimer_preset_draws_whole_complexes(cache_dir):
    config = loader_config(multimer=True, batch_size=6)
    compact = next(iter(train_loader(example_set(config, cache_dir), None, config, seed=0)))
    batch = expand(compact, config)
    validate(batch)
    chain_counts = dict(zip(compact.names, batch["gt_asym_id"].amax(1).tolist(), strict=True))
    assert chain_counts == {"2gtl": 3, "2hhb": 2}


@linux_only
@pytest.mark.parametrize(
    ("cores", "quota", "slurm_node", "ranks", "expected"),
    [
        (2, "max 100000", "", 1, 2),
        (2, "max 100000", "", 4, 1),
        (32, "max 100000", "", 8, 4),
        (128, "max 100000", "", 1, 16),
        (64, "350000 100000", "", 2, 2),
        (8, "max 100000", "32", 4, 8),
    ],
)
def test_default_worker_count(monkeypatch, tmp_path, cores, quota, slurm_node, ranks, expected):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(workers, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", slurm_node)
    assert workers.default_workers(ranks) == expected


JOB = """
import multiprocessing, signal, sys
from tests.data.test_loaders import example_set, loader_config, train_loader

config = loader_config(num_workers=2)
batches = iter(train_loader(example_set(config, sys.argv[1]), None, config, seed=0))
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
    signal.signal(number, lambda *_: None)
print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
input()
print([next(batches).step for _ in range(12)][-1], flush=True)
input()
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] != "Z"
    except OSError:
        return False


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_workers_outlive_the_jobs_signals_but_not_their_parent(cache_dir, ending):
    command = [sys.executable, "-c", JOB, str(cache_dir)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=REPOSITORY, start_new_session=True, **pipes) as job:
        try:
            pids = [int(pid) for pid in job.stdout.readline().split()]
            assert len(pids) == 2
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                os.killpg(job.pid, number)
            print(file=job.stdin, flush=True)
            assert job.stdout.readline() == "11\n"
            if ending == "exit":
                print(file=job.stdin, flush=True)
                assert job.wait(60) == 0
        finally:
            job.kill()
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("multimer", [False, True], ids=["monomer", "multimer"])
def test_batches_for_compiled_blocks_all_have_the_largest_shape(cache_dir, multimer):
    def shapes(compiled):
        config = loader_config(multimer)
        config.globals.compile = compiled
        config.data.train.update(crop_size=600, max_msa_clusters=70, max_extra_msa=80)
        loader = train_loader(example_set(config, cache_dir), None, config, seed=0)
        batches = [expand(compact, config) for compact in islice(loader, 4)]
        loader.close()
        for batch in batches:
            validate(batch)
        names = "msa_mask", "extra_msa_mask", "template_aatype"
        return {tuple(batch[name].shape[1:3] for name in names) for batch in batches}

    assert len(shapes(False)) > 1
    assert shapes(True) == {((70, 600), (80, 600), (2, 600))}
