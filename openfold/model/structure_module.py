"""The structure module (Algorithms 20, 23 and 24)."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from openfold.geometry.rigid import Rigid
from openfold.geometry.side_chains import frames_to_atom14, torsion_angles_to_frames
from openfold.model.invariant_point_attention import InvariantPointAttention
from openfold.model.primitives import LayerNorm, Linear
from openfold.ops.policy import PolicyModule
from openfold.ops.precision import without_autocast


class AngleResnetBlock(nn.Module):
    def __init__(self, c_hidden: int) -> None:
        super().__init__()
        self.linear_1 = Linear(c_hidden, c_hidden, init="relu")
        self.linear_2 = Linear(c_hidden, c_hidden, init="final")

    def forward(self, a: Tensor) -> Tensor:
        return a + self.linear_2(self.linear_1(a.relu()).relu())


class AngleResnet(nn.Module):
    def __init__(
        self, c_in: int, c_hidden: int, no_blocks: int, no_angles: int, epsilon: float
    ) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.linear_in = Linear(c_in, c_hidden)
        self.linear_initial = Linear(c_in, c_hidden)
        self.layers = nn.Sequential(*(AngleResnetBlock(c_hidden) for _ in range(no_blocks)))
        self.linear_out = Linear(c_hidden, 2 * no_angles)

    def forward(self, s: Tensor, s_initial: Tensor) -> tuple[Tensor, Tensor]:
        """Sine and cosine of each torsion, before and after normalising."""
        a = self.layers(self.linear_in(s.relu()) + self.linear_initial(s_initial.relu()))
        raw = self.linear_out(a.relu()).unflatten(-1, (-1, 2))
        return raw, raw * raw.square().sum(-1, keepdim=True).clamp(min=self.epsilon).rsqrt()


class TransitionLayer(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.linear_1 = Linear(c, c, init="relu")
        self.linear_2 = Linear(c, c, init="relu")
        self.linear_3 = Linear(c, c, init="final")

    def forward(self, s: Tensor) -> Tensor:
        return s + self.linear_3(self.linear_2(self.linear_1(s).relu()).relu())


class Transition(PolicyModule):
    def __init__(self, c: int, no_layers: int, dropout_rate: float) -> None:
        super().__init__()
        self.dropout_rate = dropout_rate
        self.layers = nn.Sequential(*(TransitionLayer(c) for _ in range(no_layers)))
        self.layer_norm = LayerNorm(c)

    def forward(self, s: Tensor) -> Tensor:
        active = self.training and self.policy.dropout
        return self.layer_norm(F.dropout(self.layers(s), self.dropout_rate, active))


class BackboneUpdate(nn.Module):
    def __init__(self, c_s: int) -> None:
        super().__init__()
        self.linear = Linear(c_s, 6, init="final")

    def forward(self, s: Tensor) -> Tensor:
        return self.linear(s)


class StructureModule(PolicyModule):
    """It produces coordinates and does little of the network's work, so it always runs in fp32."""

    def __init__(
        self,
        c_s: int,
        c_z: int,
        c_ipa: int,
        c_resnet: int,
        no_heads_ipa: int,
        no_qk_points: int,
        no_v_points: int,
        dropout_rate: float,
        no_blocks: int,
        no_transition_layers: int,
        no_resnet_blocks: int,
        no_angles: int,
        trans_scale_factor: float,
        epsilon: float,
        inf: float = 1e5,
        is_multimer: bool = False,
    ) -> None:
        super().__init__()
        self.no_blocks, self.dropout_rate = no_blocks, dropout_rate
        self.trans_scale_factor, self.is_multimer = trans_scale_factor, is_multimer
        self.layer_norm_s = LayerNorm(c_s)
        self.layer_norm_z = LayerNorm(c_z)
        self.linear_in = Linear(c_s, c_s)
        self.ipa = InvariantPointAttention(
            c_s, c_z, c_ipa, no_heads_ipa, no_qk_points, no_v_points, inf, epsilon, is_multimer
        )
        self.layer_norm_ipa = LayerNorm(c_s)
        self.transition = Transition(c_s, no_transition_layers, dropout_rate)
        self.bb_update = BackboneUpdate(c_s)
        self.angle_resnet = AngleResnet(c_s, c_resnet, no_resnet_blocks, no_angles, epsilon)

    def _fold(self, s: Tensor, z: Tensor, mask: Tensor) -> tuple[Tensor, Rigid]:
        """The single representation and the backbone frames after each layer."""
        pair_bias = self.ipa.pair_bias(z, mask)
        frames = Rigid.identity(s.shape[:-1], s.dtype, s.device, requires_grad=False)
        dropout = self.training and self.policy.dropout
        states, trajectory = [], []
        for _ in range(self.no_blocks):
            s = s + self.ipa(s, z, frames, mask, pair_bias)
            s = self.transition(self.layer_norm_ipa(F.dropout(s, self.dropout_rate, dropout)))
            frames = frames.compose_q_update_vec(self.bb_update(s))
            states.append(s)
            trajectory.append(frames.to_tensor_7())
            frames = frames.stop_rot_gradient()
        backbone = Rigid.from_tensor_7(torch.stack(trajectory))
        return torch.stack(states), backbone.scale_translation(self.trans_scale_factor)

    def forward(
        self,
        evoformer_output_dict: Mapping[str, Tensor],
        aatype: Int[Tensor, "*batch res"],
        mask: Float[Tensor, "*batch res"] | None = None,
    ) -> dict[str, Tensor]:
        """Fold from "single" and "pair". Every output but "single" starts with a layer axis."""
        single, pair = evoformer_output_dict["single"], evoformer_output_dict["pair"]
        with without_autocast(single.device):
            initial = self.layer_norm_s(single.float())
            mask = initial.new_ones(initial.shape[:-1]) if mask is None else mask
            z = self.layer_norm_z(pair.float())
            states, backbone = self._fold(self.linear_in(initial), z, mask)
            # No layer reads the side chains, so those of all layers are built at once.
            unnormalized, angles = self.angle_resnet(states, initial)
            groups = torsion_angles_to_frames(backbone, angles, aatype)
            return {
                "frames": backbone.to_tensor_4x4() if self.is_multimer else backbone.to_tensor_7(),
                "sidechain_frames": groups.to_tensor_4x4(),
                "unnormalized_angles": unnormalized,
                "angles": angles,
                "positions": frames_to_atom14(groups, aatype),
                "states": states,
                "single": states[-1],
            }
