"""Parameter names: prefixes, OpenFold's first spelling, and fused triangle projections."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

StateDict = dict[str, Tensor]

# Every variant and spelling of the network has this parameter, so it reveals the prefix.
ANCHOR = "input_embedder.linear_tf_m.bias"

_V1_TO_V2 = (
    (r"^template_angle_embedder\.", "template_single_embedder."),
    (r"^(template_(?!embedder\.))", r"template_embedder.\1"),
    (r"\.core\.(msa_transition|outer_product_mean)\.", r".\1."),
    (r"\.core\.", ".pair_stack."),
    (r"(\.ipa\.linear_(?:q|kv)_points)\.(weight|bias)$", r"\1.linear.\2"),
)
_TRIANGLE_PROJECTION = re.compile(r"(.*\.tri_mul_(?:in|out)\.linear_)(ab|a|b)(_[pg]\.\w+)")


def without_prefix(tensors: Mapping[str, Tensor]) -> StateDict:
    """Drop what wrappers put before the names: `model.`, `module.model.`, `_orig_mod.`..."""
    prefixes = [name.removesuffix(ANCHOR) for name in tensors if name.endswith(ANCHOR)]
    prefix = min(prefixes, key=len, default="")
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def current_name(name: str) -> str:
    """Today's spelling of a name from the released OpenFold checkpoints; others are kept."""
    for pattern, replacement in _V1_TO_V2:
        name = re.sub(pattern, replacement, name)
    return name


def is_multimer(names: Iterable[str]) -> bool:
    return any(".ipa.linear_k_points." in name for name in names)


def is_fused(names: Iterable[str]) -> bool:
    return any(".linear_ab_p." in name for name in names)


def with_fusion(state: Mapping[str, Tensor], fused: bool) -> StateDict:
    """The same network with the triangle products' a and b projections joined, or apart."""
    result = {}
    for name, tensor in state.items():
        match = _TRIANGLE_PROJECTION.fullmatch(name)
        if match is None or (match[2] == "ab") == fused:
            result[name] = tensor
            continue
        a, b, both = (f"{match[1]}{letters}{match[3]}" for letters in ("a", "b", "ab"))
        if not fused:
            result[a], result[b] = tensor.chunk(2)
        elif name == a and b in state:
            result[both] = torch.cat([tensor, state[b]])
    return result


def summarize(names: Iterable[str], limit: int = 4) -> str:
    """A few of the names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
