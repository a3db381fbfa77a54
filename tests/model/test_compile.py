from dataclasses import replace

import pytest
import torch

from openfold.model.model import AlphaFold
from openfold.ops import checkpointing
from openfold.ops.policy import set_policy
from tests.support import micro_config, randomize_


@pytest.mark.slow
@pytest.mark.parametrize("stack_name", ["evoformer", "extra_msa_stack"])
def test_blocks_share_one_unbroken_graph(stack_name, monkeypatch):
    """Traces forward and backward as --compile does, leaving out only the code generation."""
    graphs = []

    def count_graphs(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(checkpointing._call_block, backend=count_graphs, fullgraph=True)
    monkeypatch.setattr(checkpointing, "_compiled_call", lambda: compiled)
    torch._dynamo.reset()
    sizes = {"model.evoformer_stack.no_blocks": 3, "model.extra_msa.extra_msa_stack.no_blocks": 3}
    config = micro_config(overrides=sizes | {"globals.dropout": False, "globals.c_e": 16})
    stack = getattr(randomize_(AlphaFold(config)), stack_name)
    m, z = torch.randn(1, 4, 6, 16, requires_grad=True), torch.randn(1, 6, 6, 8, requires_grad=True)
    masks = (torch.rand(1, 4, 6) > 0.2).float(), torch.ones(1, 6, 6)
    masks[0][:, 0], masks[0][:, :, 0] = 1, 1

    def results(compile):
        set_policy(stack, replace(stack.policy, compile=compile))
        pair = stack.update(m, z, *masks, None)[1]
        return pair, torch.autograd.grad(pair.square().mean(), [m, z, *stack.blocks.parameters()])

    torch.testing.assert_close(results(True), results(False), atol=1e-4, rtol=1e-3)
    assert len(graphs) == 1
