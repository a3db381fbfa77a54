"""Names that have moved or retired are served, work as they did, and are unused by the package."""

import ast
import importlib
import pickle
import subprocess
import sys
from argparse import ArgumentParser

import pytest
import torch

from openfold.compat import moved
from tests.execution.test_fusions import LAYERS, block, make_inputs
from tests.support import REPOSITORY, micro_config, randomize_, shared_path
from tests.training import jobs


def old(path):
    module, _, name = path.partition(":")
    found = importlib.import_module(f"openfold.{module}")
    return getattr(found, name) if name else found


@pytest.mark.parametrize("name", moved.MODULES)
def test_a_moved_module_is_the_one_that_it_became(name):
    module, home = importlib.import_module(name), moved.MODULES[name]
    assert module is importlib.import_module(home) if home else module.__name__ == name
    assert not REPOSITORY.joinpath(*name.split(".")).with_suffix(".py").exists()


def test_every_listed_name_is_there():
    for module, homes in moved.NAMES.items():
        for home, names in homes.items():
            for was, _, now in (entry.partition("=") for entry in names.split()):
                served = getattr(importlib.import_module(module), was)
                assert served is getattr(importlib.import_module(home), now or was)


def test_old_paths_work_in_every_form_of_import_and_in_pickles():
    import openfold.training.ema

    from openfold.training import schedule
    from openfold.training.optimizers.schedule import Schedule

    assert schedule.Schedule is Schedule and openfold.training.ema.WeightAverage
    assert pickle.loads(b"copenfold.training.schedule\nSchedule\n.") is Schedule
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("openfold.utils.nothing")
    assert not hasattr(old("model.primitives"), "nothing")


def test_the_package_uses_none_of_them():
    served = {
        f"{module}.{entry.partition('=')[0]}"
        for module, homes in moved.NAMES.items()
        for names in homes.values()
        for entry in names.split()
    }
    for path in [*REPOSITORY.glob("openfold/**/*.py"), *REPOSITORY.glob("scripts/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                used = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
                assert not used & (served | moved.MODULES.keys()), path


@pytest.mark.slow
def test_retired_code_is_not_loaded_unless_it_is_used():
    code = "import sys, openfold.training.trainer, openfold.inference.plan; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not [name for name in loaded if ".retired" in name or ".upstream" in name]


@pytest.mark.parametrize("name", LAYERS)
def test_the_residual_keyword(name):
    build, names = LAYERS[name]
    layer, inputs = randomize_(build()).double(), make_inputs()
    arguments = [inputs[key] for key in names.split()]
    update, x = layer(*arguments), inputs["z"] if name == "outer" else arguments[0]
    keep = torch.rand_like(x[:, :1]) if name in ("row", "outgoing", "starting", "ending") else None
    if keep is not None:
        update = update * (keep.transpose(1, 2) if name == "ending" else keep)
    residual = old("ops.arguments:Residual")(keep)
    found = layer(*arguments, *[x] * (name == "outer"), residual=residual)
    torch.testing.assert_close(found, x + update)


def test_a_mask_and_a_chunk_size_by_position_and_by_name():
    layer, inputs = randomize_(LAYERS["transition"][0]()).double(), make_inputs()
    z, mask = inputs["z"], inputs["pair_mask"]
    for found in (layer(z, mask, 2), layer(z=z, chunk_size=2, mask=mask)):
        torch.testing.assert_close(found, layer(z) * mask[..., None])
    assert layer.policy.chunk_size is None and layer.policy_with(3).chunk_size == 3
    for arguments, named in (((z, mask, 2, None), {}), ((z,), {"chunks": 2})):
        with pytest.raises(TypeError):
            layer(*arguments, **named)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_block_that_is_told_to_recompute_does(backend):
    layer, inputs, saved = block().eval(), list(make_inputs().values()), {}
    old("ops.policy:set_policy")(layer, old("ops.policy:ExecutionPolicy")(backend))
    for recompute in (False, True):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):  # noqa: B023
            out = layer(*inputs, recompute)
        saved[recompute] = len(kept), torch.autograd.grad(out[1].sum(), list(layer.parameters()))
    assert saved[True][0] < saved[False][0] / 4
    torch.testing.assert_close(saved[True][1], saved[False][1])
    policy = old("ops.policy:ExecutionPolicy")(blocks_per_ckpt=1)
    run_blocks = old("ops.checkpointing:run_blocks")
    torch.testing.assert_close(run_blocks([layer], inputs[:2], inputs[2:], policy), out)


@pytest.mark.parametrize("backend", ["portable", "reference"])
def test_the_sublayers_as_functions_of_their_weights(backend):
    sublayers, arguments = old("ops.sublayers"), old("ops.arguments")
    affine, policy = old("model.primitives:affine"), old("ops.policy:ExecutionPolicy")(backend)
    layer, (m, z, msa_mask, pair_mask) = block().eval(), make_inputs().values()

    row = layer.msa_att_row
    bias = sublayers.project(z, affine(row.layer_norm_z), affine(row.linear_z), policy)
    found = row.mha.attend(m, msa_mask, bias, row.layer_norm_m, policy, layer.residual(m, 0.5))
    torch.testing.assert_close(found, m + row(m, z, msa_mask))

    weights = arguments.TransitionWeights(*map(affine, layer.msa_transition.children()))
    torch.testing.assert_close(sublayers.transition(m, weights, policy), layer.msa_transition(m))

    x = layer.pair_stack.tri_mul_in
    edges = affine(x.linear_a_p, x.linear_b_p, x.linear_a_g, x.linear_b_g)
    rest = map(affine, (x.layer_norm_out, x.linear_g, x.linear_z))
    weights = arguments.TriangleWeights(affine(x.layer_norm_in), edges, *rest)
    found = sublayers.triangle_product(z, pair_mask, weights, False, policy)
    torch.testing.assert_close(found, x(z, pair_mask))

    x = layer.outer_product_mean
    sides = sublayers.project(m, affine(x.layer_norm), affine(x.linear_1, x.linear_2), policy)
    found = sublayers.outer_product_mean(
        sides, msa_mask, pair_mask, affine(x.linear_out), policy, z
    )
    torch.testing.assert_close(found, z + x(m, msa_mask, pair_mask))


def test_map_rows():
    x, sizes = torch.randn(2, 5, 3), []
    policy = old("ops.policy:ExecutionPolicy")(chunk_size=2)
    found = old("ops.tiling:map_rows")(lambda x: sizes.append(x.shape[1]) or x.sin(), policy, 1, x)
    assert torch.equal(found, x.sin()) and sizes == [2, 2, 1]


def test_an_update_behind_a_gate():
    from tests.training.plain_loop import global_batches

    config = micro_config(overrides=jobs.SETTINGS | {"globals.dropout": False})
    (batch,), ranks = global_batches(config, 0, 1), old("training.ranks:Ranks")(torch.device("cpu"))
    first, second = (
        old("training.objective:Objective")(
            randomize_(old("model.model:AlphaFold")(config)), config
        )
        for _ in range(2)
    )
    strategy = old("training.strategies:Strategy")(first, config.optimizer, ranks, 1)
    adam = old("training.optimizer:GatedAdam")(second.parameters(), config.optimizer)
    start = torch.nn.utils.parameters_to_vector(first.parameters()).detach()
    for factor in (None, 1e-6):
        strategy.accumulate(batch, 1.0, last=True)
        strategy.update(lambda gradients: factor)  # noqa: B023
        second(batch)[0].backward()
        adam.gate = lambda gradients: factor  # noqa: B023
        adam.step()
        adam.zero_grad()
        now, same = (torch.nn.utils.parameters_to_vector(x.parameters()) for x in (first, second))
        assert torch.equal(now, same) and torch.equal(now, start) == (factor is None)


@pytest.mark.slow
def test_a_run_from_the_pieces_that_the_command_used(tmp_path):
    def parsed(name):
        parser = ArgumentParser()
        old("cli.train").add_arguments(parser)
        return parser.parse_args(jobs.command(tmp_path / name, "--max_steps", 2))

    expected, placement = (
        jobs.train(tmp_path / "now", "--max_steps", 2),
        old("training.cluster:Placement")(),
    )
    assert old("cli.train_rank:run_rank")(parsed("rank"), placement) == 0
    args = parsed("pieces")
    setup, sources = (
        old("cli.train_setup:setup_from")(args),
        old("cli.data_options:sources_from")(args),
    )
    options = old("training.options:RunOptions")(args.output_dir, max_steps=2, log_every_n_steps=1)
    start = old("training.assembly:Start")()
    assert old("training.run:train")(setup, options, sources, start, placement) == 0
    for name in ("rank", "pieces"):
        jobs.assert_identical(jobs.Run(tmp_path / name).checkpoint(), expected.checkpoint())


def test_the_tables_of_rules():
    rules = old("settings.rules")
    assert not rules.RULES["crop_size"].accepts(0) and "evoformer_stack" in rules.SECTIONS
    with pytest.raises(ValueError, match="whole number"):
        rules.check_value("crop_size", 0)


def test_the_released_cache_is_read_while_the_readers_give_its_entries():
    cache_module = old("data.cache.feature_cache")
    folder = shared_path("released/73d4514/stored/cache")
    packs = cache_module.FeatureCache(folder).packs
    keys = [path.read_bytes()[:16] for path in folder.glob("v1/*.index")]
    is_released = old("data.cache.fillers:code_digest")() == cache_module.RELEASED_READERS
    assert keys and all((packs.get(key) is not None) == is_released for key in keys)
