"""Ceilings on what a GPU is asked to do. They are counts on fake tensors, so nothing is timed."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from openfold.benchmarks.case import Case
from openfold.benchmarks.gpu_counts import (
    Launch,
    LaunchCounter,
    count_block,
    count_calls,
    count_step,
    totals,
)
from openfold.ops.triton.attention import attention_forward

BLOCK = Case("block", residues=256, rows=128, blocks=1, precision="bf16", device="cpu", threads=1)


@pytest.mark.parametrize(
    ("train", "recompute", "launches", "gigabytes", "gigaflops"),
    [(False, False, 80, 3.2, 220), (True, False, 240, 10, 740), (True, True, 330, 13, 960)],
)
def test_a_block_stays_under_its_ceilings(train, recompute, launches, gigabytes, gigaflops):
    found = totals(count_block(BLOCK, train, recompute))
    assert found["launches"] <= launches
    assert found["moved_bytes"] <= gigabytes * 1e9
    arithmetic = 648e9 if train else 216e9 * 0.99
    assert arithmetic <= found["flops"] <= gigaflops * 1e9


def test_each_operand_counts_once_and_views_are_free():
    with FakeTensorMode():
        x, weight = torch.empty(6, 4), torch.empty(5, 4)
        q, targets = torch.empty(1, 2, 3, 8, 16), [torch.empty(6, 4, dtype=torch.float16)]
        with LaunchCounter() as counter:
            x @ weight.T
            x[:1].expand(6, 4).sigmoid()
            torch._foreach_copy_(targets, [x])
            attention_forward(q, q, q, None, None)
    assert counter.launches == [
        Launch("mm", 4 * (24 + 20 + 30), 2 * 30 * 4),
        Launch("sigmoid", 4 * (4 + 24)),
        Launch("_foreach_copy_", 6 * 24),
        Launch("triton forward", 4 * (4 * 768 + 48), 2 * 2 * 768 * 8),
    ]


@pytest.mark.slow
def test_every_stack_of_a_step_takes_the_whole_kernels():
    names = [launch.name for launch in count_step(replace(BLOCK, residues=16, rows=8))]
    # Four in the Evoformer block, three in each of 4 extra-MSA blocks, two in 2 template blocks.
    assert names.count("triton query_gradient") == 4 + 3 * 4 + 2 * 2
    assert names.count("triton forward") == 4 * names.count("triton query_gradient")
    assert "native_layer_norm" in names and "is_cpu" not in vars(FakeTensor)


@pytest.mark.slow
def test_the_calls_of_a_step_stay_under_their_ceiling():
    case = replace(BLOCK, work="step", residues=64, rows=32, blocks=4, precision="32")
    assert 8_000 < count_calls(case, recompute=False) <= 12_000
