"""An edited method runs in tiles only while that gives what it gives whole."""

import pytest
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from openfold.execution.declarations import independent
from openfold.execution.layer import Layer, Observer
from openfold.model.primitives import Linear
from openfold.ops.policy import ExecutionPolicy, set_policy

Rows = Float[Tensor, "*batch rows res c"]
_ROWS = -3


def layer_with(edit):
    """Its last weights are 0, as those of the network start, which would hide any mixing."""

    class Edited(Layer):
        def __init__(self):
            super().__init__()
            self.first, self.last = Linear(4, 4), Linear(4, 4, init="final")
            self.norm = nn.BatchNorm1d(4)

        @independent("rows")
        def forward(self, x: Rows) -> Rows:
            return self.last(edit(self, self.first(x)))

    layer = Edited()
    set_policy(layer, ExecutionPolicy(chunk_size=2))
    return layer


def rows_in_each_call(layer, *shape):
    calls = []
    with torch.no_grad():
        layer(torch.randn(1, *shape, 4))  # any check is over after this
        watch = Observer(lambda _, inputs: calls.append(inputs[0].shape[_ROWS]))
        with layer.first.register_forward_pre_hook(watch):
            layer(torch.randn(1, *shape, 4))
    return calls


def mean_over_rows(_, x):
    return x - x.mean(_ROWS, keepdim=True)


def stash(layer, x):
    layer.hidden = x
    return x


def scaled_gradient(_, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / gradient.norm())
    return x


MIXING = {
    "mean": (mean_over_rows, "mixes its rows"),
    "faint": (lambda _, x: x + 1e-3 * x.mean(_ROWS, keepdim=True), "mixes its rows"),
    "neighbours": (lambda _, x: x + x.roll(1, _ROWS), "mixes its rows"),
    "position": (lambda _, x: x + torch.arange(x.shape[_ROWS])[:, None, None], "mixes its rows"),
    "far rows": (lambda _, x: x * (torch.arange(x.shape[_ROWS]) < 64)[:, None, None], "mixes"),
    "long rows": (lambda s, x: mean_over_rows(s, x) if x.shape[-2] > 64 else x, "mixes"),
    "in fp32": (lambda _, x: x @ torch.eye(4) - x.mean(_ROWS, keepdim=True), "mixes its rows"),
    "batch norm": (lambda s, x: s.norm(x.flatten(0, -2)).view(x.shape), "mixes its rows"),
    "gradient": (scaled_gradient, "mixes its rows"),
    "transpose": (lambda _, x: x + x.transpose(-2, -3), "raises RuntimeError"),
    "shared noise": (lambda _, x: x * torch.rand(x.shape[-2:]), "shares random numbers"),
    "stash": (stash, "it sets hidden"),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_method_that_mixes_rows_runs_whole_and_says_so_once(name, caplog):
    edit, reason = MIXING[name]
    assert rows_in_each_call(layer_with(edit), 70, 70) == [70]
    (line,) = caplog.messages
    assert "Edited.forward runs whole" in line and reason in line


WITHIN_ROWS = {
    "mean over residues": lambda _, x: x - x.mean(-2, keepdim=True),
    "dropout": lambda s, x: F.dropout(x, 0.5, s.training),
    "noise": lambda _, x: x + torch.randn_like(x),
    "rounding": lambda _, x: x.float().softmax(-2).to(x.dtype),
    "fp32 only": lambda _, x: x @ torch.eye(4),
}


@pytest.mark.parametrize("name", WITHIN_ROWS)
def test_an_edit_within_rows_runs_in_tiles(name, caplog):
    assert rows_in_each_call(layer_with(WITHIN_ROWS[name]), 6, 9) == [2, 2, 2]
    assert not caplog.messages


def test_a_longer_input_is_checked_again_and_a_shorter_one_is_not():
    checks = []

    def edit(layer, x):
        checks.append(x.dtype == torch.float64)
        return MIXING["long rows"][0](layer, x)

    layer = layer_with(edit)
    assert rows_in_each_call(layer, 4, 60) == [2, 2]
    count = sum(checks)
    assert rows_in_each_call(layer, 4, 50) == [2, 2] and sum(checks) == count > 0
    assert rows_in_each_call(layer, 4, 65) == [4]


def test_dropout_in_a_tile_is_the_same_when_it_is_recomputed():
    layer, x = layer_with(WITHIN_ROWS["dropout"]), torch.randn(1, 6, 9, 4, requires_grad=True)
    with torch.no_grad():
        layer.first.weight.copy_(torch.eye(4))
        layer.last.weight.copy_(torch.eye(4))
    out = layer(x)
    out.sum().backward()
    assert torch.equal(x.grad != 0, out != 0) and not out.all()


def test_the_check_leaves_the_layer_as_it_was():
    layer = layer_with(MIXING["batch norm"][0])
    layer(torch.randn(1, 6, 9, 4))
    assert layer.norm.num_batches_tracked == 1 and not layer.last.weight.any()
    assert all(p.grad is None and p.dtype == torch.float32 for p in layer.parameters())


def test_a_declaration_that_the_annotations_do_not_bear_out_is_refused():
    def forward(self, x: Tensor) -> Rows: ...

    with pytest.raises(TypeError, match="must name that axis"):
        independent("rows")(forward)
