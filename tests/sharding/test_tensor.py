"""Code that treats a sharded tensor as whole gets the whole tensor's result, or an error."""

import pytest
import torch
import torch.nn.functional as F

from openfold.execution.sharding.group import ShardGroup
from openfold.execution.sharding.mesh import arrange
from openfold.execution.sharding.tensor import Sharded, spread, whole


def assigned(x):
    x = x * 1
    x[:, 1, 1:] = 0
    x[:, 0] += 1
    x += x.transpose(1, 2).clone()
    return x.cumsum_(1)


# Functions of a [2, n, n, 3] tensor. The first kind needs no gathering along axis 1.
IN_PARTS = [
    lambda x: x + x.transpose(1, 2),
    lambda x: (1 - x) / (x.square().sum(-1, keepdim=True) + 1) ** 0.5,
    lambda x: x / x.square().sum(-1, keepdim=True),
    lambda x: torch.where(x > 0, x, x[:, :, :1] * torch.arange(x.shape[1])[:, None, None]),
    lambda x: F.gelu(F.layer_norm(F.linear(x, torch.eye(3).double()), (3,))),
    lambda x: x.softmax(2).amax((0, -1)),
    lambda x: x @ x.mT,
    lambda x: torch.stack(x.unbind(-1), 0).movedim(0, 2)[..., None].flatten(-2).squeeze(),
    lambda x: torch.stack([*x.chunk(2), x[:1]], -1),
    lambda x: torch.cat([x, torch.ones(x.shape), x.transpose(1, 2)], -1),
    lambda x: x[:, None].expand(-1, 2, *x.shape[1:]).reshape(-1, x.shape[1], 3 * x.shape[2]),
    lambda x: x.gather(-1, torch.ones(*x.shape[:-1], 1, dtype=torch.long)),
    lambda x: F.pad(x, (1, 0, 0, 2)).unflatten(-1, (2, 2)).permute(4, 3, 2, 1, 0),
]
MIXING = [
    lambda x: x - x.mean(1, keepdim=True),
    lambda x: x.sum((1, 2)) + x.mean(),
    lambda x: x.softmax(1),
    lambda x: x[:, 1:] + x[:, :-1] + x[:, -1:],
    lambda x: x[:, [1, 0]] + x[:, torch.tensor([0, 0])],
    lambda x: x.flatten(1, 2) + x.reshape(2, -1, 3),
    lambda x: torch.cat([x, x], 1).chunk(2, 1)[1] + torch.cat(x.split(1, 1), 1),
    lambda x: torch.einsum("bikc,bjkc->bijc", x, x) + x.roll(1, 1) + x.flip(1),
    lambda x: x.movedim(-1, 1) @ x.movedim(-1, 1),
    lambda x: F.pad(x, (0, 0, 0, 0, 1, 0)),
    lambda x: F.layer_norm(x, x.shape[1:]) + F.dropout(x, 0.5),
    assigned,
]


def compare_all(group, length):
    values = torch.randn(2, length, length, 3, generator=torch.manual_seed(0)).double()
    for number, function in enumerate(IN_PARTS + MIXING):
        for axis in (-3, -2, -1):
            results = []
            for holders in (ShardGroup(), group):
                leaf = values.clone().requires_grad_()
                torch.manual_seed(1)
                result = function(spread(leaf, holders, axis))
                if holders is group and axis == -3 and function in IN_PARTS:
                    assert isinstance(result, Sharded), number
                result = whole(result)
                (result * torch.randn(result.shape)).sum().backward()
                results.append((result, holders.gather(leaf.grad[None], 0, holders.size).mean(0)))
            torch.testing.assert_close(*results, msg=f"function {number}, axis {axis}")


@pytest.mark.slow
@pytest.mark.parametrize("length", [3, 7, 8])
def test_each_function_gives_the_whole_tensors_result_and_gradient(teams, length):
    teams(4).run(compare_all, length)


def sharded():
    return spread(torch.ones(1, 6, 6, 2, requires_grad=True), ShardGroup(2), -3)


def test_a_function_with_its_own_backward_is_refused_rather_than_cut_off():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    with pytest.raises(RuntimeError, match=r"torch\.autograd\.Function.*whole\(x\)"):
        Reversed.apply(sharded())
    assert Reversed.apply(whole(sharded())).requires_grad


def test_a_write_into_a_gathered_slice_is_refused_rather_than_lost():
    x = sharded()
    assert (x[:, :2] + 1).shape == (1, 2, 6, 2) and (x + 1).shape == x.shape
    x[:, :2].mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        x + 1


def test_shapes_that_do_not_match_fail_although_their_parts_do():
    with pytest.raises(RuntimeError, match=r"6.*5|5.*6|[Ss]hape mismatch"):
        sharded() + torch.ones(1, 5, 6, 2)


def test_groups_stay_inside_a_node_where_they_can(caplog):
    assert arrange(list("abab"), 2) == [[0, 2], [1, 3]]
    assert not caplog.text
    assert arrange(list("aaabbb"), 2) == [[0, 1], [2, 5], [3, 4]]
    assert "2 ranks share a sample with ranks on other nodes" in caplog.text
