"""Validation: each chain once, on the averaged weights, with no effect on training."""

import io
import shutil
import signal
from functools import partial

import pytest
import torch

from openfold.data.collate import collate
from openfold.data.featurize import featurize
from openfold.data.loading.chain_set import ChainSet
from openfold.data.sources import DataSource
from openfold.memory.meters import allocator_peak
from openfold.model.model import AlphaFold
from openfold.resources import EXAMPLE_DIR
from openfold.training import progress
from openfold.training.module import AlphaFoldModule
from openfold.training.planning.options import Setup
from openfold.training.ranks.group import Ranks
from openfold.training.validation import Validator
from tests.support import micro_config
from tests.training import faults
from tests.training.jobs import VALIDATION, Job, Run, assert_identical, command, train

pytestmark = pytest.mark.slow

ONE_PASS = {"data.common.max_recycling_iters": 0}
CHAINS = ("2gtl_A", "2gtl_B", "2hhb_A")


def validation_set(folder, chains):
    for chain in chains:
        shutil.copytree(EXAMPLE_DIR / "alignments" / chain, folder / chain)
    return ["--val_data_dir", EXAMPLE_DIR / "mmcif", "--val_alignment_dir", folder]


def test_each_chain_counts_once_whatever_the_batch_and_ranks(
    tmp_path, from_start, monkeypatch, capsys
):
    monkeypatch.setattr(progress, "LINE_EVERY_SECONDS", 0)
    flags = [*from_start, "--max_steps", 0]
    alone = [
        train(tmp_path / c, *flags, *validation_set(tmp_path / f"{c}.set", [c]), settings=ONE_PASS)
        for c in CHAINS
    ]
    flags += validation_set(tmp_path / "set", CHAINS)
    batched = train(tmp_path / "batched", *flags, "--batch_size", 2, settings=ONE_PASS)
    on_ranks = Job(command(tmp_path / "ranks", *flags, settings=ONE_PASS)).wait()
    said = capsys.readouterr().err
    assert all(f"Validating: {done}/2 batches" in said for done in range(3))
    assert on_ranks.output.count("Validating: 0/2 batches") == 1
    for run in (batched, on_ranks):
        assert run.column("val/chains") == [3]
        for name in ("loss", "lddt_ca", "drmsd_ca", "alignment_rmsd", "gdt_ts", "gdt_ha"):
            mean = sum(each.column(f"val/{name}")[0] for each in alone) / 3
            assert run.column(f"val/{name}") == pytest.approx([mean], rel=1e-4), name


def test_a_terminal_gets_a_bar_in_place_of_lines(caplog):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    with caplog.at_level("INFO", progress.log.name):
        shown = progress.ValidationProgress(7, terminal, is_shown=True)
        shown.advance()
        shown.close()
    assert "Validating" in terminal.getvalue() and "/7 [" in terminal.getvalue()
    assert not caplog.text


def test_validation_leaves_training_alone_also_when_it_fails(tmp_path, monkeypatch, capsys):
    plain = train(tmp_path / "plain", "--max_steps", 3, settings=ONE_PASS)
    forward, calls = AlphaFold.forward, []

    def fail_once(model, batch):
        if not model.training:
            calls.append(batch["aatype"].shape[-1])
            torch.rand(3)
            if len(calls) == 2:
                raise torch.OutOfMemoryError("out of memory")
        return forward(model, batch)

    monkeypatch.setattr(AlphaFold, "forward", fail_once)
    flags = ["--max_steps", 3, *VALIDATION, "--val_check_interval", 1]
    validated = train(tmp_path / "validated", *flags, settings=ONE_PASS)
    assert_identical(validated.checkpoint(), plain.checkpoint())
    assert calls == [140] * 3  # uncropped
    assert validated.column("val/skipped_chains") == [0, 1, 0]
    assert validated.steps_with("val/lddt_ca") == [1, 3]
    assert "Validation leaves out 2gtl_D: out of memory" in capsys.readouterr().err


@pytest.fixture
def scripted_scores(monkeypatch):
    """Give the validations these lDDTs, by step."""

    def script(scores):
        after_step = AlphaFoldModule.training_step
        steps = [0]

        def training_step(module, *arguments):
            after_step(module, *arguments)
            steps.append(module.progress.step)

        def score(_validator, _batch, show):
            return {"loss": (1, 1), "lddt_ca": (scores[steps[-1] - 1], 1)}

        monkeypatch.setattr(AlphaFoldModule, "training_step", training_step)
        monkeypatch.setattr(Validator, "score", score)

    return script


def test_early_stopping_and_the_best_checkpoint_survive_a_restart(tmp_path, scripted_scores):
    scripted_scores([0.3, 0.5, 0.4, 0.55, 0.45, 0.9])
    flags = [*VALIDATION, "--train_epoch_len", 1, "--resume_from_ckpt", "auto"]
    flags += ["--early_stopping", "true", "--patience", 3, "--min_delta", 0.1]
    train(tmp_path / "run", *flags, "--max_epochs", 3)
    run = train(tmp_path / "run", *flags, "--max_epochs", 6)
    assert run.checkpoint()["global_step"] == 5
    assert run.checkpoint("best.ckpt")["global_step"] == 4


def test_a_validation_that_a_signal_cut_short_is_made_up(tmp_path):
    flags = [*VALIDATION, "--max_steps", 3, "--val_check_interval", 2, "--resume_from_ckpt", "auto"]
    arguments = command(tmp_path / "run", *flags, settings=ONE_PASS)
    stop = partial(faults.signal_at, 2, signal.SIGTERM, {0})
    job = Job(arguments, ranks=1, prepare=stop).wait(128 + signal.SIGTERM)
    assert job.steps_with("val/lddt_ca") == []
    assert Job(arguments, ranks=1).wait().steps_with("val/lddt_ca") == [2, 3]
    assert Run(job.folder).column("step") == [1, 2, 3]


def test_validation_in_bf16_peaks_lower_than_in_fp32():
    source = DataSource("validation", *VALIDATION[1::2])
    peaks, cpu = {}, torch.device("cpu")
    for precision in ("32", "bf16"):
        settings = ONE_PASS | {
            "globals.precision": precision,
            "globals.c_z": 128,
            "globals.chunk_size": 16,
        }
        config = micro_config(overrides=settings)
        batch = collate([featurize(ChainSet(source, config).load(0), config, "eval", 0)])
        validator = Validator(AlphaFold(config).eval(), Setup(config), Ranks(cpu), None)
        peaks[precision] = allocator_peak(partial(validator.score, batch, show=True), cpu)
        assert validator.showcase is not None
    assert peaks["bf16"] < 0.9 * peaks["32"]


def test_a_bug_in_validation_is_not_taken_for_a_bad_chain(tmp_path, monkeypatch):
    forward = AlphaFold.forward
    monkeypatch.setattr(
        AlphaFold,
        "forward",
        lambda m, b: forward(m, b) if m.training else torch.ones(2) @ torch.ones(3),
    )
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        train(tmp_path / "run", "--max_steps", 1, *VALIDATION, settings=ONE_PASS)
