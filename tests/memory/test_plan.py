import json
from dataclasses import replace

import pytest
import torch

from openfold.benchmarks.workloads import training_step
from openfold.cli.main import run_command
from openfold.files import write_json
from openfold.memory.bound import activation_bound
from openfold.memory.layout import Layout, training_state
from openfold.memory.meters import TensorMeter, allocator_peak
from openfold.memory.plan import Planner, largest_size
from openfold.memory.report import format_report
from openfold.memory.shortcuts import FakeMeter
from openfold.memory.synthetic import synthetic_batch
from openfold.memory.trace import parameter_bytes, policy_on
from openfold.model.model import AlphaFold
from openfold.settings.storage import config_to_dict
from openfold.weights.finetune import prepare_finetuning_
from tests.memory.networks import bare_config
from tests.support import micro_config

CPU = torch.device("cpu")


def test_both_meters_count_each_storage_while_it_lives():
    def work():
        first = torch.ones(1000)
        second = first.view(10, 100).mul_(2) + 1
        del first
        return second.sum(0)

    with TensorMeter() as meter:
        work()
    assert (meter.peak, meter.live, meter.calls) == (8000, 0, 5)
    assert allocator_peak(work, CPU) == pytest.approx(8000, abs=16)  # and a wrapped scalar


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "residues"),
    [
        (micro_config(overrides={"model.evoformer_stack.no_blocks": 3}), 40),
        (micro_config(multimer=True, train=False, overrides={"globals.precision": "bf16"}), 24),
        (bare_config({"globals.checkpointed_share": 0.5}), 64),
        (bare_config({"globals.blocks_per_ckpt": 4, "finetune.lora_rank": 2}), 48),
        (bare_config({"finetune.freeze": ("*_embedder", "evoformer.blocks.[0-7]")}), 56),
    ],
    ids=["monomer", "multimer", "some blocks", "groups with LoRA", "frozen"],
)
def test_the_plan_is_within_a_tenth_of_a_real_step(config, residues):
    planner = Planner(config, "cpu")
    shape = planner.shape(residues)

    def real_step():
        model = AlphaFold(config)
        prepare_finetuning_(model, config.finetune)
        training_step(model, config, update=True)(synthetic_batch(config, shape, labels=True))

    planned = planner.footprint(planner.policy, shape)
    assert planned.total == pytest.approx(allocator_peak(real_step, CPU), rel=0.1)
    assert not planner.plainly_fits(planner.policy, shape, planned.total)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["train", "predict"])
def test_the_shortcuts_of_a_trace_change_no_figure(mode, monkeypatch):
    def trace():
        config = micro_config(multimer=mode == "predict", overrides={"globals.precision": "bf16"})
        planner = Planner(config, "cpu", mode=mode)
        return planner.trace(planner.policy, planner.shape(24))

    quick = trace()
    monkeypatch.setattr(FakeMeter, "run", TensorMeter.run)
    assert quick == trace()


@pytest.mark.slow
def test_the_plan_is_within_a_tenth_of_a_real_prediction():
    config = micro_config(train=False, overrides={"model.evoformer_stack.no_blocks": 2})
    planner = Planner(config, "cpu", mode="predict")
    shape = planner.shape(96)

    @torch.no_grad()
    def predict():
        AlphaFold(config).eval()(synthetic_batch(config, shape, labels=False))

    planned = planner.footprint(planner.policy, shape)
    assert planned.total == pytest.approx(allocator_peak(predict, CPU), rel=0.1)
    assert not planner.plainly_fits(planner.policy, shape, planned.total)


@pytest.mark.slow
def test_the_bound_is_above_the_trace_at_large_sizes():
    planner = Planner(bare_config({"globals.precision": "bf16"}), "cuda")
    shape = replace(planner.shape(1024), clusters=512, batch_size=2)
    stored = planner.checkpointing(0)
    for policy in (stored, replace(stored, backend="reference")):
        bound = activation_bound(planner.config, policy_on("cuda", policy), shape, train=True)
        assert bound > planner.trace(policy, shape).activations


@pytest.mark.parametrize(
    ("layout", "device", "gradients", "optimizer", "buckets"),
    [
        (Layout(), "cuda", 400, 800, 0),
        (Layout(world_size=4), "cuda", 400, 800, 400),
        (Layout(world_size=4, zero_stage=1, bucket_elements=10), "cuda", 400, 300, 40),
        (Layout(4, accumulation=2, zero_stage=1, bucket_elements=10), "cuda", 500, 300, 40),
        (Layout(world_size=4, zero_stage=2, bucket_elements=10), "cuda", 100, 300, 40),
        (Layout(4, zero_stage=2, offload_optimizer=True, bucket_elements=10), "cuda", 0, 0, 40),
        (Layout(4, zero_stage=2, offload_optimizer=True, bucket_elements=10), "cpu", 100, 300, 40),
    ],
)
def test_what_each_strategy_holds(layout, device, gradients, optimizer, buckets):
    state = training_state(layout, parameters=1000, trained=400, device_type=device)
    assert (state.parameters, state.ema) == (1000, 400)
    assert (state.gradients, state.optimizer, state.buckets) == (gradients, optimizer, buckets)


def test_frozen_parameters_have_no_training_state():
    model = AlphaFold(micro_config())
    everything = 4 * sum(p.numel() for p in model.parameters())
    frozen = 4 * sum(p.numel() for p in model.evoformer.parameters())
    config = micro_config(overrides={"finetune.freeze": "evoformer"})
    assert parameter_bytes(config, train=True) == (everything, everything - frozen)


@pytest.mark.parametrize("start", [13, 256, 5000])
@pytest.mark.parametrize("room", [10, 10**5, 3 * 10**6, 10**9])
@pytest.mark.parametrize(
    "need",
    [
        lambda n: 7 * n * n + 900 * n + 5000,
        lambda n: 40 * n + 30,
        lambda n: max(n**3 // 50, 2000 * n),
        lambda n: 10**4 * (n // 100) + 3 * n * n,
    ],
)
def test_the_largest_size_fits_and_is_near_the_limit(need, start, room):
    found = largest_size(need, start, room)
    assert found is None or need(found) <= room
    assert need(int(1.1 * (found or 0)) + 8) > room


@pytest.mark.slow
def test_the_command_splits_the_peak_and_finds_the_largest_crops(tmp_path, capsys):
    settings = tmp_path / "config.json"
    write_json(settings, config_to_dict(bare_config()))
    flags = "--config_preset tiny --accelerator cpu --precision 32 --devices 2 --json"
    arguments = [*flags.split(), "--memory_budget=40MB", f"--experiment_config_json={settings}"]
    assert run_command("plan", arguments) == 0

    report = json.loads(capsys.readouterr().out)
    levels, crops = report["levels"], report["largest_crop"]
    peaks = [level["peak_bytes"] for level in levels.values()]
    assert list(levels) == ["none", "half", "all", "as configured"]
    assert peaks[0] > peaks[1] > peaks[2] == peaks[3]
    assert report["peak_bytes"] == levels["all"]["peak_bytes"]
    parts = ("parameters", "gradients", "optimizer", "ema", "buckets", "activations")
    assert sum(levels["all"][f"{part}_bytes"] for part in parts) == levels["all"]["peak_bytes"]
    assert crops["with_checkpointing"] > crops["without_checkpointing"] > 0
    assert (crops["without_checkpointing"] >= 64) == levels["none"]["fits"]
    assert "Not modelled" in format_report(report)


@pytest.mark.slow
def test_the_command_plans_predictions_for_a_gpu_that_need_not_be_there(capsys):
    assert (
        run_command("plan", ["--config_preset", "tiny", "--predict", "50", "--accelerator", "gpu"])
        == 0
    )
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("50 ")]
    assert row.endswith("yes")


def test_training_flags_are_refused_for_a_prediction(capsys):
    assert run_command("plan", ["--predict", "50", "--batch_size", "2"]) == 1
    assert "--batch_size" in capsys.readouterr().err
