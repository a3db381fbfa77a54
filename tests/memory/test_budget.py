import re

import pytest
import torch
from openfold.ops.checkpointing import checkpointed_blocks

from openfold.config import model_config
from openfold.errors import InputError
from openfold.memory import plan
from openfold.memory.budget import fit_inference, fit_training, training_shape
from openfold.memory.capacity import device_budget, host_memory
from openfold.memory.plan import Planner
from tests.memory.networks import bare_config

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)  # a plan does not touch the device


@pytest.fixture
def no_tracing(monkeypatch):
    monkeypatch.setattr(plan, "Tracer", None)


def test_what_plainly_fits_is_not_traced(no_tracing):
    assert fit_training(model_config("tiny", train=True), 10**9, CPU).blocks_per_ckpt is None
    config = model_config("initial_training", train=True)
    config.globals.precision = "bf16"
    assert fit_training(config, 400 * 10**9, GPU).keep_intermediates
    config.globals.keep_intermediates = False
    assert fit_training(config, 35 * 10**9, GPU).blocks_per_ckpt is None
    assert fit_inference(config, 500, 15 * 10**9, GPU).tile_bytes is None


@pytest.mark.parametrize(
    "given",
    [
        {"blocks_per_ckpt": 3},
        {"blocks_per_ckpt": None},
        {"checkpointed_share": 0.25},
        {"offload_activations": True},
        {"chunk_size": 5},
    ],
)
def test_the_users_settings_are_kept(no_tracing, given):
    config = bare_config({f"globals.{key}": value for key, value in given.items()})
    assert vars(fit_training(config, 10**10, CPU)).items() >= given.items()


def test_the_longest_chain_bounds_a_step_without_a_crop(no_tracing):
    config = model_config("tiny", train=True)
    config.data.train.crop = False
    assert fit_training(config, 10**10, CPU).blocks_per_ckpt == 1
    assert fit_training(config, 10**9, CPU, longest=76).blocks_per_ckpt is None
    assert not config.data.train.crop


def test_checkpointing_every_block_can_be_insisted_on(no_tracing):
    assert fit_training(bare_config(), 10**10, CPU, keep_checkpointing=True).blocks_per_ckpt == 1


@pytest.mark.slow
def test_only_as_many_blocks_are_checkpointed_as_needed():
    planner = Planner(bare_config(), "cpu")
    budget = planner.footprint(planner.checkpointing(5 / 12), training_shape(planner)).total
    assert checkpointed_blocks(fit_training(planner.config, budget, CPU), 12) == 5


@pytest.mark.slow
def test_offloading_is_the_last_resort():
    planner = Planner(bare_config({"data.train.crop_size": 512}), "cuda")
    offload = planner.levels()["offload"]
    budget = planner.footprint(offload, training_shape(planner)).total
    assert fit_training(planner.config, budget, GPU) == offload
    assert planner.trace(offload, training_shape(planner)).offloaded > 11 * 512**2 * 32 * 4


@pytest.mark.slow
def test_a_refusal_names_a_crop_that_fits():
    budget = 12 * 10**6
    with pytest.raises(InputError, match=r"12.0 MB.* crop 64 needs") as refusal:
        fit_training(bare_config(), budget, CPU)
    crop = int(re.search(r"data.train.crop_size=(\d+)", str(refusal.value))[1])
    planner = Planner(bare_config(), "cpu")
    assert planner.footprint(planner.checkpointing(1), planner.shape(crop)).total <= budget


def test_a_budget_below_the_weights_is_refused_at_once(no_tracing):
    with pytest.raises(InputError, match=r"at any crop or MSA size.*--lora_rank"):
        fit_training(bare_config(), 1000, CPU)


@pytest.mark.slow
def test_a_long_target_gets_smaller_tiles_or_is_refused(monkeypatch):
    planner = Planner(bare_config(), "cuda", mode="predict")
    usual = planner.footprint(planner.policy, planner.shape(600)).total
    assert fit_inference(planner.config, 600, usual - 1, GPU).tile_bytes == plan.SMALL_TILE_BYTES
    with pytest.raises(InputError, match="600 residues need"):
        fit_inference(planner.config, 600, 10**5, GPU)
    monkeypatch.setattr(plan.Tracer, "trace", None)  # what is known settles a shorter target
    assert fit_inference(planner.config, 590, usual, GPU).tile_bytes is None


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step\n", {"job/step/memory.max": "max\n", "job/memory.max": "5000\n"}),
        ("0::/\n", {"memory.max": "5000\n"}),
        ("4:cpu:/x\n3:memory:/hidden/job\n", {"memory/memory.limit_in_bytes": "5000\n"}),
    ],
)
def test_a_control_groups_limit_counts(tmp_path, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == 5000
    assert host_memory(tmp_path / "another system") > 10**8


def test_ranks_on_a_cpu_share_its_memory():
    assert device_budget(CPU, local_ranks=4) == device_budget(CPU) // 4 < host_memory() / 4


@pytest.mark.parametrize(("compiled", "planned"), [(False, 40), (True, 64)])
def test_a_compiled_run_is_planned_at_the_crop_that_it_pads_to(monkeypatch, compiled, planned):
    lengths = []
    monkeypatch.setattr(
        Planner, "fits", lambda _, __, shape, ___: not lengths.append(shape.residues)
    )
    config = model_config("tiny", train=True)
    config.globals.compile = compiled
    fit_training(config, 10**9, CPU, longest=40)
    assert lengths == [planned]
