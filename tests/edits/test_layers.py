"""An edit of a layer, in a copy of the repository, changes training as its plain maths says.

The plain maths is the same copy under `backend=reference`, which only calls the code as written.
"""

import pytest
import torch

from tests.edits.checkout import Checkout
from tests.training.jobs import Run, command, relative_error

pytestmark = pytest.mark.slow

PRECISIONS = ("32", "bf16")
# More than 64 residues, in several tiles, with blocks that are recomputed.
SETTINGS = {
    "data.train.crop_size": 72,
    "data.common.max_recycling_iters": 0,
    "data.common.use_templates": False,
    "globals.chunk_size": 24,
    "globals.blocks_per_ckpt": 1,
    "optimizer.clip_norm": None,
    # On random weights, the structure module would magnify bf16's rounding past the edits' effects.
    **{f"loss.{name}.weight": 0 for name in ("fape", "supervised_chi", "plddt_loss")},
}
# Weights without zeros. A parameter's values follow from its name, whatever else the network has.
START = f"""
import torch, zlib
from openfold.model.model import AlphaFold
from openfold.weights.saving import save_weights
from tests.support import micro_config
config = micro_config(overrides={SETTINGS})
state = AlphaFold(config).state_dict()
for name, x in state.items():
    x.normal_(generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if x.ndim > 1:
        x *= 0.7 / x.shape[-1] ** 0.5
    elif "mha.linear_q" in name:
        x *= 3
    else:
        x.mul_(0.1).add_("layer_norm" in name and name.endswith("weight"))
save_weights(state, config, "start.safetensors")
"""
BUILT = "        self.aux_heads = AuxiliaryHeads(parts.heads)\n"
LINEAR = "        self.evoformer.blocks[0].pair_stack.pair_transition.linear_1"
RELU = "self.linear_2(F.relu(self.linear_1(self.layer_norm(z))))"
ATTEND = "        o = attention(q, k, v, bias, mask, policy=self.policy)\n"
WINDOW = """        if bias is not None:
            index = bias.new_ones(x.shape[-2], dtype=int).cumsum(0)
            bias = bias + 8 * ((index[:, None] - index).abs() > 64)
"""

# The file, its old and new text, and what the run says.
EDITS = {
    "a bias on linear_q": (
        "model/attention.py",
        "Linear(c_q, width, bias=False,",
        "Linear(c_q, width, bias=True,",
        "mha.linear_q.bias is a tensor, not None",
    ),
    "another eps": (
        "model/primitives.py",
        "eps: float = LAYER_NORM_EPS",
        "eps: float = 0.5",
        "eps is 0.5, not 1e-05",
    ),
    "GELU in the transition": (
        "model/pair_transition.py",
        "F.relu(",
        "F.gelu(",
        "PairTransition.forward in openfold/model/pair_transition.py",
    ),
    "a changed Linear.forward": (
        "model/primitives.py",
        "F.linear(input, self.weight, self.bias)",
        "F.linear(input, self.weight, self.bias) * (1 if self.init == 'default' else 1.3)",
        "Linear.forward in openfold/model/primitives.py",
    ),
    "a forward hook": (
        "model/model.py",
        BUILT,
        f"{BUILT}{LINEAR}.register_forward_hook(lambda _, __, out: 4 * out)\n",
        "pair_transition runs as written, not fused: linear_1 has a forward hook",
    ),
    "a backward hook": (
        "model/model.py",
        BUILT,
        f"{BUILT}{LINEAR}.register_full_backward_hook(lambda _, d_in, __: (9 * d_in[0],))\n",
        "pair_transition runs as written, not fused: linear_1 has a backward hook",
    ),
    "a window beyond 64 residues": (
        "model/attention.py",
        ATTEND,
        WINDOW + ATTEND,
        "SelfAttention.forward in openfold/model/attention.py",
    ),
    "a mean over rows": (
        "model/pair_transition.py",
        RELU,
        f"{RELU} + z.mean(-3, keepdim=True)",
        "PairTransition.forward runs whole, not in tiles, and needs more memory: it mixes its rows",
    ),
    "a primitive's definition": (
        "ops/primitives.py",
        "logits.softmax(-1) @ v",
        "(4 * logits).softmax(-1) @ v",
        "The attention op runs as written, without its back ends",
    ),
}


def one_step(checkout, backend, precision):
    folder = checkout.root / f"{backend}_{precision}"
    flags = ["--resume_from_ckpt", "start.safetensors", "--resume_model_weights_only"]
    settings = SETTINGS | {"globals.backend": backend}
    words = command(folder, *flags, "--max_steps", 1, settings=settings, precision=precision)
    return ["train", *words]


def gradient(checkout, backend, precision):
    """After one unclipped step, Adam's first moment is a tenth of it."""
    return Run(checkout.root / f"{backend}_{precision}").checkpoint()["adam"]["exp_avg"]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    checkout = Checkout(tmp_path_factory.mktemp("stock"))
    said = checkout.run(*(one_step(checkout, "auto", p) for p in PRECISIONS), first=START)
    assert all("21 of 21 layers fused" in text and "as written" not in text for text in said)
    return {precision: gradient(checkout, "auto", precision) for precision in PRECISIONS}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_trains_as_written(name, stock, tmp_path):
    *edit, announcement = EDITS[name]
    checkout = Checkout(tmp_path)
    checkout.edit(*edit)
    runs = [("auto", "32"), ("auto", "bf16"), ("reference", "32")]
    said = checkout.run(*(one_step(checkout, *run) for run in runs), first=START)

    plain = gradient(checkout, "reference", "32")
    assert all(torch.isfinite(x).all() for x in plain.values())
    for precision, text, tolerance in zip(PRECISIONS, said, (1e-5, 0.05), strict=False):
        assert announcement in text
        assert ("runs whole" in text) == (name == "a mean over rows")
        error = relative_error(gradient(checkout, "auto", precision), plain)
        effect = relative_error(stock[precision], {key: plain[key] for key in stock[precision]})
        assert error < tolerance and error < effect / 3, (precision, error, effect)
