from dataclasses import replace
from functools import cache

import pytest
import torch

from openfold.errors import InputError
from openfold.execution import compiling, stacks
from openfold.memory.synthetic import Shape, synthetic_batch
from openfold.model.model import AlphaFold
from openfold.model.pair_transition import PairTransition
from openfold.ops.policy import set_policy
from openfold.training.objective import Objective
from tests.support import micro_config, randomize_


@pytest.fixture
def graphs(monkeypatch):
    """Traces forward and backward as --compile does, leaving out only the code generation.

    It gives the name of the function that each graph is of. A graph break is an error.
    """
    traced = []

    @cache
    def compiled(function, cuda_graphs):
        def note(graph, inputs):
            traced.append(function.__name__)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        return torch.compile(function, backend=note, fullgraph=True, dynamic=False)

    monkeypatch.setattr(compiling, "_compiled", compiled)
    monkeypatch.setattr(compiling, "_failed", set())
    monkeypatch.setattr(compiling, "say_once", pytest.fail)
    torch._dynamo.reset()
    return traced


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack_name", "edited", "keep"),
    [("evoformer", False, True), ("extra_msa_stack", False, False), ("evoformer", True, False)],
)
def test_blocks_share_one_unbroken_graph(stack_name, edited, keep, graphs):
    sizes = {"model.evoformer_stack.no_blocks": 3, "model.extra_msa.extra_msa_stack.no_blocks": 3}
    sizes |= {"globals.c_e": 16, "globals.keep_intermediates": keep}
    config = micro_config(overrides=sizes | {"globals.dropout": False})
    stack = getattr(randomize_(AlphaFold(config)), stack_name)
    for block in stack.blocks if edited else ():
        block.msa_att_row.mha.linear_q.bias = torch.nn.Parameter(torch.randn(16))
        block.pair_stack.tri_mul_in.layer_norm_out.eps = 0.5
        set_policy(block.msa_att_row, replace(stack.policy, chunk_size=2))
    m, z = torch.randn(1, 4, 6, 16, requires_grad=True), torch.randn(1, 6, 6, 8, requires_grad=True)
    masks = (torch.rand(1, 4, 6) > 0.2).float(), torch.ones(1, 6, 6)
    masks[0][:, 0], masks[0][:, :, 0] = 1, 1

    def results(compile):
        stack.policy = replace(stack.policy, compile=compile)
        pair = stack.update(m, z, *masks)[1]
        return pair, torch.autograd.grad(pair.square().mean(), [m, z, *stack.blocks.parameters()])

    torch.testing.assert_close(results(True), results(False), atol=1e-4, rtol=1e-3)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("multimer", [False, True])
def test_the_rest_of_the_step_has_no_graph_break(multimer, graphs, monkeypatch):
    monkeypatch.setattr(stacks, "as_policy_says", lambda function, *_: function)  # tested above
    settings = {"data.common.max_recycling_iters": 0, "model.structure_module.no_blocks": 1}
    settings |= {"loss.violation.weight": 1.0, "globals.compile": True, "globals.cuda_graphs": True}
    config = micro_config(multimer, overrides=settings)
    objective = Objective(randomize_(AlphaFold(config)), config)
    batch = synthetic_batch(config, Shape.largest(config, "train", 8), labels=True)

    def results(compile):
        set_policy(objective, replace(objective.policy, compile=compile))
        torch.manual_seed(0)
        loss, values = objective(batch)
        return values, torch.autograd.grad(loss, [*objective.parameters()], materialize_grads=True)

    torch.testing.assert_close(results(True), results(False), atol=1e-3, rtol=1e-3)
    embedders = ["_embed", "_embed_pairs", "_merge", "_embed_extra_msa"]
    assert graphs == [*embedders, "_structure", "forward", "_measure"]


@pytest.mark.slow
@pytest.mark.parametrize("eps", [1e-5, 0.5])
def test_a_layer_under_a_callers_own_compiler_is_one_graph_and_right(eps):
    layer, z = randomize_(PairTransition(8, 2)), torch.randn(1, 4, 4, 8)
    layer.layer_norm.eps = eps
    set_policy(layer, replace(layer.policy, chunk_size=2))
    torch._dynamo.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    expected = layer.linear_2(layer.linear_1(layer.layer_norm(z)).relu())
    torch.testing.assert_close(compiled(z), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"globals.cuda_graphs": True},
        {"globals.use_cuequivariance_attention": True, "globals.backend": "reference"},
    ],
)
def test_a_switch_that_could_not_act_is_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        AlphaFold(micro_config(overrides=settings))
