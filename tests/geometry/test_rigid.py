"""Rotations and rigid frames against SciPy and against plain 4 x 4 matrices."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation as SciPyRotation
from torch.testing import assert_close

from openfold.geometry import quaternions
from openfold.geometry.rigid import Rigid
from openfold.geometry.rotation import Rotation


def tensor(array):
    return torch.tensor(np.asarray(array), dtype=torch.float32)


def close(actual, expected):
    assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.fixture(params=["quats", "rot_mats"])
def make(request):
    """Random frames of a given shape, in each of the two storage formats."""
    generator = torch.Generator().manual_seed(0)

    def frames(*shape):
        rotation = Rotation(quats=torch.randn(*shape, 4, generator=generator))
        if request.param == "rot_mats":
            rotation = Rotation(rot_mats=rotation.get_rot_mats())
        return Rigid(rotation, torch.randn(*shape, 3, generator=generator))

    return frames


def test_conversions_agree_with_scipy_half_turns_included():
    axes = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [0.6, -0.8, 0], [0, 0, 0]])
    vectors = np.concatenate([np.pi * axes, np.random.default_rng(0).normal(size=(50, 3))])
    truth = SciPyRotation.from_rotvec(vectors)
    quats, matrices = tensor(truth.as_quat()).roll(1, -1), tensor(truth.as_matrix())
    close(quaternions.quat_to_rot(quats), matrices)
    close((quaternions.rot_to_quat(matrices) * quats).sum(-1).abs(), torch.ones(55))
    close(Rotation(matrices).get_rotvec()[4:], tensor(truth.as_rotvec())[4:])


def test_rot_to_quat_has_finite_gradients_at_the_identity_and_on_padding():
    matrices = torch.stack([torch.eye(3), torch.zeros(3, 3)]).requires_grad_()
    quaternions.rot_to_quat(matrices).sum().backward()
    assert matrices.grad.isfinite().all()


def test_algebra_agrees_with_matrices(make):
    a, b, points = make(2, 5), make(2, 5), make(2, 5).get_trans()
    matrix = a.to_tensor_4x4()
    close(a.compose(b).to_tensor_4x4(), matrix @ b.to_tensor_4x4())
    close(a.invert().to_tensor_4x4(), matrix.inverse())
    close(a.apply(points), (matrix[..., :3, :3] @ points[..., None])[..., 0] + a.get_trans())
    close(a.invert_apply(a.apply(points)), points)
    composed = a.get_rots().compose_q(b.get_rots())
    close(composed.get_rot_mats(), a.compose(b).get_rots().get_rot_mats())
    close(Rigid.from_tensor_7(a.to_tensor_7()).to_tensor_4x4(), matrix)
    assert a[..., None].compose(b[:, None]).shape == (2, 5, 5)


def test_backbone_update(make):
    frames, update = make(4), make(4).to_tensor_7()[:, 1:]
    step = Rigid.from_tensor_7(torch.cat([torch.ones(4, 1), update], -1), normalize_quats=True)
    close(frames.compose_q_update_vec(update).to_tensor_4x4(), frames.compose(step).to_tensor_4x4())
    frozen = frames.compose_q_update_vec(update, torch.zeros(4, 1))
    close(frozen.to_tensor_4x4(), frames.to_tensor_4x4())


def test_frames_from_points(make):
    frames = make(6)
    n, ca, c = (frames.apply(tensor(p)) for p in ([-0.5, 1.4, 0], [0, 0, 0], [1.5, 0, 0]))
    close(Rigid.make_transform_from_reference(n, ca, c).to_tensor_4x4(), frames.to_tensor_4x4())
    close(Rigid.from_3_points(2 * ca - c, ca, n).to_tensor_4x4(), frames.to_tensor_4x4())


def test_behaves_like_a_tensor(make):
    frames = make(2, 3)
    matrix, mask = frames.to_tensor_4x4(), tensor([[1, 0, 1], [0, 1, 0]])
    for index in (1, (slice(None), 2), (..., None), mask > 0):
        expected = matrix.flatten(-2).movedim(-1, 0)
        expected = torch.stack([part[index] for part in expected], -1).unflatten(-1, (4, 4))
        close(frames[index].to_tensor_4x4(), expected)
    assert frames.unsqueeze(0).shape == (1, 2, 3)
    assert frames.unsqueeze(-1).shape == frames.unsqueeze(2).shape == (2, 3, 1)
    close(Rigid.cat([frames, frames], -1).to_tensor_4x4(), torch.cat([matrix, matrix], 1))
    top = (matrix * mask[..., None, None])[..., :3, :]
    close((frames * mask).to_tensor_4x4()[..., :3, :], top)
    close((mask * frames).to_tensor_4x4()[..., :3, :], top)
    picked = (frames * tensor([0, 1, 0])).map_tensor_fn(lambda x: x.sum(-1))
    close(picked.to_tensor_4x4(), matrix[:, 1])
    close(frames.scale_translation(10).get_trans(), 10 * frames.get_trans())


@pytest.mark.parametrize("fmt", ["quat", "rot_mat"])
def test_identity_and_stopped_gradients(fmt):
    frames = Rigid.identity((2, 3), torch.bfloat16, fmt=fmt)
    close(frames.to_tensor_4x4(), torch.eye(4).expand(2, 3, 4, 4))
    assert frames.get_rots().requires_grad
    assert not frames.stop_rot_gradient().get_rots().requires_grad
    assert frames.stop_rot_gradient().get_trans().requires_grad
    close(Rigid(None, torch.zeros(3)).to_tensor_4x4(), torch.eye(4))
    close(Rigid(Rotation.identity((), fmt=fmt), None).to_tensor_4x4(), torch.eye(4))


def test_geometry_is_fp32_inside_autocast(make):
    a, b = make(5).scale_translation(300), make(5)
    update = b.to_tensor_7()[:, 1:].bfloat16()

    def run():
        return a.compose(b).compose_q_update_vec(update).invert_apply(update[:, :3])

    expected = run()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(run(), expected, rtol=0, atol=0)
    assert expected.dtype == torch.float32


@pytest.mark.parametrize(
    "build",
    [
        lambda: Rotation(),
        lambda: Rotation(torch.eye(3), torch.ones(4)),
        lambda: Rotation(torch.eye(4)),
        lambda: Rigid(None, None),
        lambda: Rigid(Rotation(torch.eye(3)), torch.zeros(2, 3)),
        lambda: Rigid.from_tensor_7(torch.zeros(6)),
        lambda: Rigid.identity((2,)).unsqueeze(2),
    ],
)
def test_wrong_shapes_are_refused(build):
    with pytest.raises(ValueError, match=r"give|not|range"):
        build()
