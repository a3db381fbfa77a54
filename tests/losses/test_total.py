import pytest
import torch
from openfold.utils.tensor_utils import tensor_tree_map
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from openfold.config import model_config
from openfold.features import pad_and_stack
from openfold.losses import tiles
from openfold.losses.total import AlphaFoldLoss
from openfold.metrics.summary import structure_metrics
from tests.losses import cases
from tests.losses.watch import Watch, saved_bytes

CONFIDENCE = ("plddt_loss", "tm", "experimentally_resolved")


def make_loss(preset="finetuning_ptm", **changes):
    config = model_config(preset).loss
    config.drmsd.weight = 0.1
    config.update_from_flattened_dict(changes)
    return AlphaFoldLoss(config)


def evaluate(loss, parameters, batch):
    """Each term per sample, and the gradient of their mean total."""
    parameters = {name: value.clone().requires_grad_() for name, value in parameters.items()}
    terms = loss.per_sample(cases.outputs(parameters, batch), batch)
    gradients = torch.autograd.grad(terms["loss"].mean(), list(parameters.values()))
    return terms, dict(zip(parameters, gradients, strict=True))


def assert_batch_equals_samples(loss, samples, parameters, batch, stacked):
    terms, gradients = evaluate(loss, stacked, batch)
    for i, (sample, own) in enumerate(zip(samples, parameters, strict=True)):
        alone, own_gradients = evaluate(loss, own, sample)
        assert_close({name: value[i] for name, value in terms.items()}, alone, rtol=1e-5, atol=1e-6)
        for name, gradient in own_gradients.items():
            expected = torch.zeros_like(gradients[name][i])  # nothing flows into the padding
            expected[tuple(map(slice, gradient.shape))] = gradient / len(samples)
            assert (gradients[name][i] - expected).norm() <= 1e-4 * expected.norm(), name


@pytest.mark.parametrize("padding", ["zeros", "another protein"])
def test_a_batch_equals_its_samples_alone(padding):
    samples = [
        cases.random_sample(22),
        cases.random_sample(13, rows=2, resolution=3.5, clamped=0.0),
        cases.random_sample(5, rows=1),
    ]
    parameters = [cases.random_parameters(len(s["aatype"]), len(s["true_msa"])) for s in samples]
    if padding == "zeros":
        batch, stacked = pad_and_stack(samples), cases.random_parameters(22)
    else:
        batch = cases.stack_into(cases.random_sample(25, rows=4), samples)
        stacked = cases.random_parameters(25, rows=4)
    stacked = cases.stack_into(stacked, parameters)
    assert_batch_equals_samples(make_loss(), samples, parameters, batch, stacked)


def test_a_dimer_a_tetramer_and_a_chain_equal_the_three_alone():
    samples = [cases.random_complex(entities, 5)[0] for entities in ([1, 1], [1, 2, 1, 2], [1])]
    parameters = [cases.random_parameters(len(s["aatype"]), classes=22) for s in samples]
    batch = cases.stack_into(cases.random_complex([1, 1, 2], 8)[0], samples)
    stacked = cases.stack_into(cases.random_parameters(24, classes=22), parameters)
    assert_batch_equals_samples(make_loss("tiny_multimer"), samples, parameters, batch, stacked)


def test_chains_of_70_and_88_residues_give_the_mean_of_the_two():
    samples = [cases.random_sample(n) for n in (70, 88)]
    parameters = [cases.random_parameters(n) for n in (70, 88)]
    batch, loss = pad_and_stack(samples), make_loss()
    out = cases.outputs(cases.stack_into(parameters[1], parameters), batch)
    total, together = loss(out, batch, _return_breakdown=True)
    first, second = (
        loss(cases.outputs(own, sample), sample, _return_breakdown=True)[1]
        for own, sample in zip(parameters, samples, strict=True)
    )
    assert_close(together, {name: (first[name] + second[name]) / 2 for name in first})
    assert total == together["loss"]
    assert_close(first["loss"], first["unscaled_loss"] * 70**0.5)


@pytest.mark.parametrize("length", [1, 9])
def test_no_resolved_atoms_gives_finite_losses_and_gradients(length):
    sample, parameters = cases.random_sample(length, missing=1.0), cases.random_parameters(length)
    terms, gradients = evaluate(make_loss(), parameters, sample)
    assert all(value.isfinite().all() for value in (*terms.values(), *gradients.values()))
    assert terms["fape"] == terms["distogram"] == terms["drmsd"] == 0


def test_a_new_model_with_every_residue_at_the_origin_has_finite_gradients():
    sample, parameters = cases.random_sample(9), cases.random_parameters(9)
    parameters["frames"] = torch.eye(7)[0].expand_as(parameters["frames"])
    parameters["angles"] = torch.zeros_like(parameters["angles"])
    terms, gradients = evaluate(make_loss(), parameters, sample)
    assert all(value.isfinite().all() for value in (*terms.values(), *gradients.values()))


def test_moving_the_true_structure_changes_nothing():
    # Enough is missing that some symmetric atoms have lost their partners.
    sample, parameters = cases.random_sample(42, missing=0.3), cases.random_parameters(42)
    assert (sample["atom14_gt_exists"] != sample["atom14_alt_gt_exists"]).any()
    expected = evaluate(make_loss(), parameters, sample)[0]
    for spread in (3.0, 100.0):
        positions = cases.random_frames(spread=spread).apply(sample["all_atom_positions"])
        moved = cases.labelled(sample["aatype"], positions, sample["all_atom_mask"])
        assert_close(evaluate(make_loss(), parameters, moved)[0], expected, rtol=1e-5, atol=1e-5)


def test_a_perfect_prediction_with_symmetric_atoms_renamed_is_perfect():
    sample, (frames, angles) = cases.random_complex([1, 2, 4], 7)
    sample = {k: v for k, v in sample.items() if not k.startswith(("gt_", "asym"))}
    turned = angles.clone()
    turned[:, 3:] *= 1 - 2 * sample["rigidgroups_group_is_ambiguous"][:, 4:, None]
    assert not torch.equal(turned, angles)
    terms = evaluate(make_loss(), cases.random_parameters(21, pose=(frames, turned)), sample)[0]
    assert terms["fape"] < 2e-3
    assert terms["supervised_chi"] < 1e-5


@pytest.mark.parametrize(("resolution", "counts"), [(0.0, False), (3.0, True), (3.1, False)])
def test_confidence_is_learnt_from_well_resolved_structures_only(resolution, counts):
    sample = cases.random_sample(8, resolution=resolution)
    terms = evaluate(make_loss(), cases.random_parameters(8), sample)[0]
    assert [bool(terms[name] > 0) for name in CONFIDENCE] == [counts] * 3


def test_each_sample_has_its_own_clamp():
    sample, parameters = cases.random_sample(12), cases.random_parameters(12)
    batch = pad_and_stack([sample, sample | {"use_clamped_fape": torch.tensor(0.0)}])
    stacked = cases.stack_into(parameters, [parameters] * 2)
    clamped, unclamped = evaluate(make_loss(), stacked, batch)[0]["fape"]
    assert clamped < 1 < unclamped


def test_weight_zero_skips_structure_terms_but_keeps_heads_in_the_graph():
    config = model_config("model_1_ptm").loss
    config.tm.weight = 0.0
    sample, parameters = cases.random_sample(8), cases.random_parameters(8)
    terms, gradients = evaluate(AlphaFoldLoss(config), parameters, sample)
    assert not {"violation", "drmsd"} & terms.keys()
    assert not gradients["tm_logits"].any()
    assert not gradients["experimentally_resolved_logits"].any()
    total, breakdown = AlphaFoldLoss(config)(cases.outputs(parameters, sample), sample, True)
    assert breakdown["violation"] > 0
    assert breakdown["drmsd"] > 0
    assert total == terms["loss"]


def test_a_weighted_loss_with_no_head_is_refused():
    sample, parameters = cases.random_sample(4), cases.random_parameters(4)
    del parameters["tm_logits"]
    with pytest.raises(ValueError, match=r"loss\.tm\.weight"):
        make_loss()(cases.outputs(parameters, sample), sample)


def test_a_nan_in_the_prediction_reaches_the_loss():
    sample = cases.random_complex([1, 1])[0]
    parameters = cases.random_parameters(14, classes=22)
    parameters["frames"][3, -1, 4] = torch.nan
    terms = evaluate(make_loss("tiny_multimer"), parameters, sample)[0]
    assert terms["fape"].isnan()
    assert terms["violation"].isnan()


def test_autocast_changes_nothing():
    sample = cases.random_complex([1, 1])[0]
    parameters = cases.random_parameters(14, classes=22)
    expected = evaluate(make_loss("tiny_multimer"), parameters, sample)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(
            evaluate(make_loss("tiny_multimer"), parameters, sample), expected, rtol=0, atol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize("multimer", [False, True])
def test_runs_on_fake_tensors_and_on_real_ones_afterwards(multimer, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_PAIRS", 1000)
    sample = cases.random_complex([1, 1], 4)[0] if multimer else cases.random_sample(8)
    parameters = cases.random_parameters(8, classes=23 - multimer)
    # A tolerance of its own, so that some tables are first used on fake tensors.
    changes = {"violation.clash_overlap_tolerance": 1.25 + multimer}
    loss = make_loss("tiny_multimer" if multimer else "finetuning_ptm", **changes)
    with FakeTensorMode() as mode:  # it raises on .item() and on shapes that depend on values
        fakes = [{k: mode.from_tensor(v) for k, v in part.items()} for part in (parameters, sample)]
        assert evaluate(loss, *fakes)[1]["frames"].shape == parameters["frames"].shape
    assert evaluate(loss, parameters, sample)[0]["loss"].isfinite()


def test_a_step_copies_no_constants_never_waits_and_makes_few_calls():
    sample, parameters = cases.random_sample(8), cases.random_parameters(8)
    batch, stacked = pad_and_stack([sample]), cases.stack_into(parameters, [parameters])
    evaluate(make_loss(), stacked, batch)
    with Watch() as watch:
        evaluate(make_loss(), stacked, batch)
        atoms = batch["all_atom_positions"]
        structure_metrics(atoms, atoms, batch["all_atom_mask"], superpose=False)
    assert not {"lift_fresh", "_local_scalar_dense", "nonzero"} & set(watch.names)
    assert len(watch.names) < 1600


def test_no_tensor_spans_all_pairs_of_atoms(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_PAIRS", 2**16)
    length = 64
    sample, parameters = cases.random_sample(length), cases.random_parameters(length)
    # The pair heads' own logits are as large as what this test looks for.
    del parameters["distogram_logits"], parameters["tm_logits"]
    out = tensor_tree_map(lambda x: x.clone().requires_grad_(), cases.outputs(parameters, sample))
    loss = make_loss(**{"distogram.weight": 0.0, "tm.weight": 0.0})
    with Watch() as watch:
        total, kept = saved_bytes(lambda: loss(out, sample))
        total.backward()
    one_float_per_frame_and_atom = 4 * (8 * length) * (14 * length)
    assert max(watch.largest, kept) < one_float_per_frame_and_atom / 2
