from dataclasses import replace

import pytest
import torch

from openfold.execution import stacks
from openfold.model.model import AlphaFold
from openfold.model.pair_transition import PairTransition
from openfold.ops.policy import set_policy
from tests.support import micro_config, randomize_


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack_name", "edited", "keep"),
    [("evoformer", False, True), ("extra_msa_stack", False, False), ("evoformer", True, False)],
)
def test_blocks_share_one_unbroken_graph(stack_name, edited, keep, monkeypatch):
    """Traces forward and backward as --compile does, leaving out only the code generation."""
    graphs = []

    def count_graphs(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(stacks._call_block, backend=count_graphs, fullgraph=True)
    monkeypatch.setattr(stacks, "_compiled_call", lambda: compiled)
    torch._dynamo.reset()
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
@pytest.mark.parametrize("eps", [1e-5, 0.5])
def test_a_layer_under_a_callers_own_compiler_is_one_graph_and_right(eps):
    layer, z = randomize_(PairTransition(8, 2)), torch.randn(1, 4, 4, 8)
    layer.layer_norm.eps = eps
    set_policy(layer, replace(layer.policy, chunk_size=2))
    torch._dynamo.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    expected = layer.linear_2(layer.linear_1(layer.layer_norm(z)).relu())
    torch.testing.assert_close(compiled(z), expected)
