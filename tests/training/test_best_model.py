"""The best weights of a run, the checkpoints that it keeps, and what it says at its end."""

import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from openfold.cli.main import run_command
from openfold.np.protein import Protein
from openfold.reports.standing import Scored, read_standing
from openfold.reports.validated import ValidatedChain
from openfold.training import train as train_plan
from openfold.training.chain_scores import mean_dockq, pooled_chains, with_few_structures
from openfold.training.ranks.group import Ranks
from openfold.training.selection.metric import Metric
from openfold.training.selection.scores import Result, Scoreboard
from openfold.training.validation import Validator
from openfold.weights.containers import read_notes
from openfold.weights.loading import read_weights
from tests.training import faults
from tests.training.jobs import VALIDATION, assert_identical, command, train, train_with
from tests.training.scripts import plan
from tests.training.test_validation import validation_set

AUTO = ("--resume_from_ckpt", "auto")
QUICK = {"data.common.max_recycling_iters": 0, "ema.decay": 0.0, "data.eval.max_templates": 0}
RUINOUS = QUICK | {"optimizer.learning_rate": 1.0}
EACH_STEP = (*VALIDATION, "--val_check_interval", 1, *AUTO)


def assert_same_weights(path, other):
    found, expected = load_file(path), read_weights(other).state_dict
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def last_line(capsys):
    return capsys.readouterr().err.splitlines()[-1]


@pytest.fixture
def script(monkeypatch):
    """Give the validations these lDDTs, by step from 0, and the same numbers as losses."""

    def set_scores(scores):
        steps = [0]
        for step in range(1, len(scores)):
            faults.before_step(step, lambda _, step=step: steps.append(step), monkeypatch.setattr)

        def score(_validator, _batch, show):
            return dict.fromkeys(["loss", "lddt_ca"], (scores[steps[-1]], 1))

        monkeypatch.setattr(Validator, "score", score)

    return set_scores


def test_a_fine_tune_that_only_gets_worse_says_so_and_keeps_the_starting_weights(
    tmp_path, start_weights, capsys
):
    given = shutil.copy(start_weights, tmp_path / "given.safetensors")
    flags = [*EACH_STEP, "--init_weights", given, "--best_metric", "distogram", "--max_steps", 2]
    run = train(tmp_path / "run", *flags, settings=RUINOUS)
    best, (start, *later) = run.folder / "best.safetensors", run.column("val/distogram")
    assert len(later) == 2 and min(later) > start
    said = last_line(capsys)
    assert (
        "did not improve on the starting weights" in said and f"({min(later) - start:+.3f}" in said
    )
    assert said.endswith(f"Take {best} (the starting weights).")
    assert_same_weights(best, start_weights)
    standing = read_standing(run.folder)
    assert standing.start == standing.best == Scored(0, start)
    assert (standing.status, standing.last) == ("finished", Scored(2, later[-1]))

    # Resubmitted when all is done, and the file that it began with is gone.
    os.remove(given)
    train(run.folder, *flags, settings=RUINOUS)
    assert last_line(capsys) == said and read_standing(run.folder) == standing
    assert_same_weights(best, start_weights)
    page = (run.folder / "report.html").read_text()
    assert "did not improve" in page and "2gtl_D" in page


def test_the_best_and_the_last_are_kept_across_a_restart(tmp_path, start_weights, script, capsys):
    script([0.3, 0.5, 0.7, 0.2, 0.6, 0.1])
    flags = [*EACH_STEP, "--init_weights", start_weights, "--checkpoint_every_n_steps", 1]
    flags += ["--keep_best_checkpoints", 2, "--keep_last_checkpoints", 2]
    run = train(tmp_path / "run", *flags, "--max_steps", 3, settings=QUICK)
    folder, best = run.folder / "checkpoints", run.folder / "best.safetensors"
    shutil.copy(folder / "best-1.ckpt", folder / "best-0.ckpt")  # a user's copy
    train(run.folder, *flags, "--max_steps", 5, settings=QUICK)
    steps = {path.stem: run.checkpoint(path.name)["global_step"] for path in folder.glob("*.ckpt")}
    kept = {"best-2": 2, "best-4": 4, "last-4": 4, "last-5": 5}
    assert steps == kept | {"best": 2, "last": 5, "best-0": 1}
    assert_same_weights(best, folder / "best-2.ckpt")
    said = last_line(capsys)
    assert "improved on the starting weights: val/lddt_ca went from 0.300 to 0.700 (+0.400" in said

    # Another metric chooses again among what is there, and loses nothing.
    train(run.folder, *flags, "--max_steps", 5, "--best_metric", "val/loss", settings=QUICK)
    assert_same_weights(best, folder / "last.ckpt")
    assert_same_weights(run.folder / "earlier_best_1.safetensors", folder / "best-2.ckpt")


def test_weights_that_are_newer_than_the_last_checkpoint_stay_the_best(tmp_path, script):
    """As when a job is killed between the two files."""
    script([None, 0.2, 0.3, 0.9])
    flags = [*EACH_STEP, "--checkpoint_best_val", "false"]
    run = train(tmp_path / "run", *flags, "--max_steps", 1, settings=QUICK)
    early = shutil.copy(run.folder / "checkpoints/last.ckpt", tmp_path)
    train(run.folder, *flags, "--max_steps", 3, settings=QUICK)
    later = shutil.move(run.folder / "checkpoints/last.ckpt", tmp_path / "later.ckpt")
    shutil.copy(early, run.folder / "checkpoints")
    train(run.folder, *flags, "--max_steps", 2, settings=QUICK)
    assert_same_weights(run.folder / "best.safetensors", later)
    assert read_standing(run.folder).best == Scored(3, 0.9)


def test_another_validation_set_scores_the_start_again_and_leaves_training_alone(
    tmp_path, start_weights
):
    flags = ["--init_weights", start_weights, "--lora_rank", 2, *AUTO, "--max_steps"]
    whole = train(tmp_path / "whole", *flags, 2, settings=RUINOUS)
    other = validation_set(tmp_path / "set", ["2hhb_A"])
    start = train(tmp_path / "start", *flags, 0, *other, settings=RUINOUS).column("val/lddt_ca")
    run = train(tmp_path / "run", *flags, 1, *VALIDATION, settings=RUINOUS)
    assert run.column("val/lddt_ca")[:1] != start
    train(run.folder, *flags, 2, *other, settings=RUINOUS)
    assert [read_standing(run.folder).start.value] == start
    assert_identical(run.checkpoint(), whole.checkpoint())


def test_a_checkpoint_without_scores_resumes_and_offers_its_best(tmp_path):
    """Earlier releases stored none."""
    run = train(tmp_path / "run", *EACH_STEP, "--max_steps", 1, settings=QUICK)
    os.remove(run.folder / "best.safetensors")
    for name in ("last.ckpt", "best.ckpt"):
        state = run.checkpoint(name)
        del state["scores"], state["origin"], state["validated_chains"]
        torch.save(state, run.folder / "checkpoints" / name)
    train(run.folder, *EACH_STEP, "--max_steps", 1, settings=QUICK)
    assert read_standing(run.folder).best == Scored(1, *run.column("val/lddt_ca"))
    assert_same_weights(run.folder / "best.safetensors", run.folder / "checkpoints/best.ckpt")


@pytest.mark.slow
def test_two_ranks_under_zero_choose_the_best_and_show_every_chain(tmp_path, start_weights):
    chains = ["2gtl_A", "2hhb_A"]
    flags = [*validation_set(tmp_path / "set", chains), "--init_weights", start_weights, *AUTO]
    flags += ["--max_steps", 1, "--best_metric", "distogram", "--keep_best_checkpoints", 1]
    job = train_with("zero2", tmp_path / "run", *flags, settings=QUICK).wait()
    start, trained = job.column("val/distogram")
    assert trained < start and job.output.count("Training improved") == 1
    assert_same_weights(job.folder / "best.safetensors", job.folder / "checkpoints/best-1.ckpt")
    stored = job.checkpoint()["validated_chains"]
    assert sorted(chain["name"] for chain in stored if "predicted" in chain) == chains

    flags += validation_set(tmp_path / "other", ["2gtl_B"])
    job = train_with("zero2", job.folder, *flags, settings=QUICK).wait()
    standing = read_standing(job.folder)
    assert standing.start.value != start and standing.best.value != trained
    assert read_notes(job.folder / "best.safetensors")["step"] == standing.best.step


def test_dockq_chooses_among_weights_for_complexes(tmp_path, capsys):
    held_out = validation_set(tmp_path / "set", ["2hhb_A", "2hhb_B"])
    flags = ["--best_metric", "dockq", "--max_steps", 0]
    run = train(tmp_path / "run", *flags, *held_out, preset="tiny_multimer", settings=QUICK)
    (value,) = run.column("val/dockq")
    assert 1 / 3 < value < 0.5  # a new network puts all residues in one place, so all touch
    assert read_standing(run.folder).best == Scored(0, value)
    assert "DockQ says little" in last_line(capsys)
    arguments = command(tmp_path / "single", *flags, *VALIDATION, preset="tiny_multimer")
    assert run_command("train", arguments) == 1
    assert "only single chains" in last_line(capsys)


def test_dockq_is_the_mean_over_chains_that_touch():
    def lines_at(*heights):
        positions = np.random.default_rng(0).normal(0, 0.3, (5 * len(heights), 37, 3))
        positions[..., 0] += 3.8 * (np.arange(len(positions)) % 5)[:, None]
        positions[..., 1] += np.repeat(heights, 5)[:, None]
        mask, chains = np.ones(positions.shape[:2]), np.repeat(range(len(heights)), 5)
        return Protein(positions, chains * 0, mask, chains * 0, mask, chains)

    true = lines_at(0, 4, 8, 100)
    assert mean_dockq(lines_at(0, 4, 8, 500), true) == pytest.approx(1)
    assert mean_dockq(lines_at(0, 4, 900, 100), true) == pytest.approx(0.5, abs=0.01)
    assert mean_dockq(lines_at(0, 4), lines_at(0, 100)) is None


def test_only_the_best_and_the_worst_chains_keep_their_structures():
    kept = []
    for score in np.random.default_rng(0).permutation(20):
        kept = with_few_structures([*kept, ValidatedChain("x", {"lddt_ca": score}, "p", "t")])
    pooled = pooled_chains(kept, Ranks(torch.device("cpu")))
    assert len(pooled) == 20
    assert [c.metrics["lddt_ca"] for c in pooled if c.true] == [19, 18, 17, 16, 3, 2, 1, 0]


def test_weights_do_not_win_by_giving_nan_for_the_hard_chains():
    whole, partial = Result(1, {"val/lddt_ca": 0.5}), Result(2, {"val/lddt_ca": 0.9}, non_finite=1)
    assert Scoreboard(Metric(), {}).ranked([partial, whole])[0] is whole


def test_a_run_without_validation_and_one_that_fails_say_so(tmp_path, monkeypatch):
    outcome = train_plan(plan(tmp_path, max_steps=0))
    assert outcome.best_weights == outcome.weights
    assert "nothing shows whether training helped" in outcome.standing.verdict
    seen = []
    faults.before_step(1, lambda _: seen.append(read_standing(tmp_path)), monkeypatch.setattr)
    faults.before_step(2, lambda _: 1 / 0, monkeypatch.setattr)
    with pytest.raises(ZeroDivisionError):
        train_plan(plan(tmp_path, max_steps=5, resume_from_ckpt="auto"))
    states = [(s.status, s.step, s.last_step) for s in (*seen, read_standing(tmp_path))]
    assert states == [("running", 0, 5), ("failed", 1, 5)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lddt", "Did you mean 'lddt_ca'"),
        ("dockq", "needs a multimer model"),
        ("violation", "not computed while loss.violation.weight is 0"),
    ],
)
def test_a_metric_that_no_validation_would_give_is_refused(name, message, tmp_path, capsys):
    assert run_command("train", command(tmp_path / "run", *VALIDATION, "--best_metric", name)) == 1
    assert message in last_line(capsys) and not (tmp_path / "run").exists()
