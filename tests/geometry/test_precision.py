import pytest
import torch
from torch._subclasses import FakeTensorMode

from openfold.geometry.tables import Table
from openfold.geometry.vectors import exact_matmul
from tests.losses.watch import Watch


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_exact_matmul_ignores_autocast_and_the_matmul_precision(device):
    generator = torch.Generator().manual_seed(0)
    a, b = (300 * torch.randn(2, 64, 64, generator=generator)).to(device)
    expected = a.double() @ b.double()
    before = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("medium")
        with torch.autocast(device, torch.bfloat16):
            product = exact_matmul(a, b)
    finally:
        torch.set_float32_matmul_precision(before)
    # Equality shows that the fp64 route was taken, also on hardware that ignores the setting.
    assert torch.equal(product, expected.float())


def test_a_table_is_copied_once():
    table, index = Table([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([1], dtype=torch.uint8)
    assert table[index].tolist() == [[3, 4]]
    with Watch() as watch:
        table[index]
    assert "lift_fresh" not in watch.names


def test_a_table_first_used_in_validation_serves_training():
    table, x = Table([2.0]), torch.ones(1, requires_grad=True)
    with torch.inference_mode():
        table.beside(x)
    (x * table.beside(x)).backward()
    assert x.grad == 2


def test_a_table_never_keeps_a_fake_tensor():
    table, real = Table([2.0]), torch.ones(1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        table.beside(real)
        table.beside(torch.ones(1))
    assert table.beside(real).item() == 2
