"""The recipes of docs/editing.md, each in a copy of the repository; and editors' mistakes."""

import json

import pytest
import torch

from openfold.data.cache.feature_cache import folder_name
from openfold.model.model import AlphaFold
from openfold.weights.saving import save_weights
from tests.edits.checkout import Checkout
from tests.support import micro_config, randomize_
from tests.training.jobs import SETTINGS, Run, as_flags, command, learned_state

pytestmark = pytest.mark.slow

PLAN = ["plan", "--config_preset", "tiny", *as_flags(SETTINGS), "--memory_budget", "20MB", "--json"]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def train(folder, *flags, **options):
    return ["train", *command(folder, "--max_steps", 3, *flags, **options)]


def planned_parameters(text):
    plan = json.loads(text[text.index("{\n") :])
    assert plan["peak_bytes"] > 0
    return plan["levels"]["none"]["parameters_bytes"] // 4


def stock_parameters():
    return sum(p.numel() for p in AlphaFold(micro_config(overrides=SETTINGS)).parameters())


def test_a_new_loss_with_its_own_key(checkout, tmp_path):
    checkout.edit(
        "config.py",
        '        "drmsd": {',
        '        "spread": {"weight": 0.1, "scale": positive(10.0)},\n        "drmsd": {',
    )
    checkout.write(
        "losses/spread.py",
        "def spread_loss(ca, mask, scale):\n"
        "    return (ca.square().sum(-1) * mask).sum(-1) / mask.sum(-1) / scale\n",
    )
    anchor = "        if every_term or config.violation.weight:\n"
    checkout.edit(
        "losses/total.py",
        anchor,
        "        from openfold.losses.spread import spread_loss\n"
        '        terms["spread"] = spread_loss(\n'
        '            atom37[..., CA, :], batch["seq_mask"], config.spread.scale)\n' + anchor,
    )
    runs = [Run(tmp_path / name) for name in ("on", "off", "rescaled", "refused")]
    said = checkout.run(
        train(runs[0].folder),
        train(runs[1].folder, "--set", "loss.spread.weight=0"),
        train(runs[2].folder, "--set", "loss.spread.scale=5"),
        train(runs[3].folder, "--set", "loss.spread.scale=0"),
        PLAN,
        statuses=[0, 0, 0, 1, 0],
    )
    warnings = [line for line in said[0].splitlines() if line.startswith("warning")]
    about_any_short_run = ("validation set", "ema.decay", "confidence heads")
    assert [
        x for x in warnings if "spread" in x or not any(map(x.count, about_any_short_run))
    ] == []
    assert len(checkout.edited) == 3
    on, off, rescaled = (run.column("train/spread") for run in runs[:3])
    assert on[1] > 0 and rescaled[1] == pytest.approx(2 * on[1], rel=1e-3) and on[2] != off[2]
    with_it, without = (run.column("train/unscaled_loss")[1] for run in runs[:2])
    assert with_it - without == pytest.approx(0.1 * on[1], abs=1e-5)
    assert "loss.spread.scale is 0; it must be a number above 0" in said[3]
    assert planned_parameters(said[4]) == stock_parameters()


def test_a_new_input_feature(checkout, tmp_path):
    checkout.edit(
        "features.py",
        "    # Alignments\n",
        '    "charge": _real(RES, CHANNEL),\n    # Alignments\n',
    )
    checkout.edit(
        "data/featurize.py",
        '        "aatype": aatype,\n',
        '        "aatype": aatype,\n'
        '        "charge": np.stack([np.isin(aatype, ids) for ids in ([1, 11], [3, 6])], -1),\n',
    )
    built = "        self.input_embedder = InputEmbedder(**parts.input_embedder)\n"
    checkout.edit(
        "model/model.py", built, built + "        self.charge = torch.nn.Linear(2, settings.c_m)\n"
    )
    used = '        beta, _ = pseudo_beta(batch["aatype"], previous.positions)\n'
    checkout.edit(
        "model/model.py", used, '        m = m + self.charge(batch["charge"])[:, None]\n' + used
    )
    run = Run(tmp_path / "run")
    # Under this budget, training traces the network too.
    said = checkout.run(train(run.folder, "--batch_size", 2, "--memory_budget", "20MB"), PLAN)
    assert len(checkout.edited) == 3
    assert run.checkpoint()["adam"]["exp_avg"]["charge.weight"].abs().sum(0).all()
    assert planned_parameters(said[1]) == stock_parameters() + 3 * 16


def test_a_new_head_from_existing_weights(checkout, tmp_path):
    config, weights = micro_config(overrides=SETTINGS), tmp_path / "old.safetensors"
    old = randomize_(AlphaFold(config)).state_dict()
    save_weights(old, config, weights)
    checkout.edit(
        "config.py", '        "drmsd": {', '        "burial": {"weight": 1.0},\n        "drmsd": {'
    )
    built = "        self.plddt = PerResidueLDDTCaPredictor(**config.lddt)\n"
    checkout.edit(
        "model/heads.py", built, built + "        self.burial = LinearHead(config.lddt.c_in, 1)\n"
    )
    given = '                "lddt_logits": lddt_logits,\n'
    checkout.edit(
        "model/heads.py",
        given,
        given + '                "burial": self.burial(outputs["single"])[..., 0],\n',
    )
    checkout.edit(
        "losses/total.py",
        "        terms = {}\n",
        '        beta, mask = batch["pseudo_beta"], batch["pseudo_beta_mask"]\n'
        "        near = (beta[:, None] - beta[:, :, None]).norm(dim=-1) < 10\n"
        '        error = (out["burial"] - (near * mask[:, None]).sum(-1) / 10).square()\n'
        '        terms = {"burial": (error * mask).sum(-1) / mask.sum(-1).clamp(min=1)}\n',
    )
    (tmp_path / "one.fasta").write_text(">one\nMKVLAAGIW\n")
    run, start = (
        Run(tmp_path / "run"),
        ["--resume_from_ckpt", weights, "--resume_model_weights_only"],
    )
    predict = ["predict", tmp_path / "one.fasta", "--skip_relaxation", "--weights"]
    said = checkout.run(
        train(run.folder, *start),
        train(run.folder, *start, "--partial_weights", "--freeze", "evoformer"),
        PLAN,
        [*predict, run.folder],
        [*predict, weights, "--partial_weights"],
        statuses=[1, 0, 0, 0, 0],
    )
    assert len(checkout.edited) == 3
    assert "lacks parameters" in said[0] and "--partial_weights" in said[0]
    fresh = "start untrained:\n  aux_heads.burial.linear.weight\n  aux_heads.burial.linear.bias\n"
    assert fresh in said[1] and fresh in said[4] and "untrained" not in said[3]
    trained = learned_state(run.checkpoint())["weights"]
    assert trained["aux_heads.burial.linear.weight"].any() and len(run.column("train/burial")) == 3
    assert all(torch.equal(trained[k], x) for k, x in old.items() if k.startswith("evoformer."))
    assert planned_parameters(said[2]) == stock_parameters() + 17


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("data/featurize.py", "    whole = _residue_features(chains, multimer, chain_gap)\n"),
        ("data/readers/structure.py", "    polymers: dict[str, _Polymer] = {}\n"),
    ],
)
def test_a_bug_in_the_data_code_stops_the_run_with_its_traceback(checkout, tmp_path, path, line):
    checkout.edit(path, line, f"    [][0]  # the bug\n{line}")
    workers = {"data.data_module.data_loaders.num_workers": 1}
    done = checkout.start(train(tmp_path / "run", settings=workers))
    assert done.returncode == 1 and "IndexError" in done.stderr
    assert f"openfold/{path}" in done.stderr and "# the bug" in done.stderr


def test_an_edited_reader_fills_a_cache_of_its_own(checkout, tmp_path):
    def losses(name):
        (said,) = checkout.run(train(tmp_path / name, "--feature_cache_dir", cache))
        return Run(tmp_path / name).column("train/fape"), said

    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    cache = tmp_path / "cache"
    checkout.edit("data/readers/structure.py", "import re\n", "import re  # a comment\n")
    before, _ = losses("before")
    (own,) = cache.iterdir()
    assert own.name == folder_name()
    kept = contents(own)
    checkout.edit(
        "data/readers/structure.py", "atoms.positions[part],", "atoms.positions[part] / 2,"
    )
    after, said = losses("after")
    assert after[0] != pytest.approx(before[0], rel=0.01) and "filled by other readers" in said
    assert len(list(cache.iterdir())) == 2 and contents(own) == kept


def test_a_layer_that_reads_values_trains_though_it_cannot_be_planned(checkout, tmp_path):
    relu = "        return self.linear_2(F.relu("
    checkout.edit("model/pair_transition.py", relu, f"        assert z.isfinite().all()\n{relu}")
    said = checkout.run(train(tmp_path / "run", "--memory_budget", "20MB"), PLAN, statuses=[0, 1])
    for text in said:
        assert "Memory cannot be planned, because" in text and "pair_transition.py, line" in text
