"""Triton kernels for what lies between a sublayer's matmuls. `ops/portable/steps.py` defines each.

Activations are [batch, rows, length, channel] with any strides, so a transposed or channel-major
one is read and written where it lies. Arithmetic is in fp32. A sum over the positions is left as
one partial sum for each block of them, so there are no atomics and the gradients are reproducible.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Value: TypeAlias = tl.core.base_value  # a scalar, a block, or a tuple such as (pointer, strides)


@triton.jit
def _locate(
    rows: Value, length: Value, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr
) -> Value:
    """This program's [BLOCK, WIDTH] cells, which of them exist, and its block's number."""
    program = tl.program_id(0).to(tl.int64)
    runs = (CHANNELS + WIDTH - 1) // WIDTH
    blocks = (length + BLOCK - 1) // BLOCK
    block = program // runs
    positions = (block % blocks * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels = (program % runs * WIDTH + tl.arange(0, WIDTH))[None, :]
    cells = (block // blocks // rows, block // blocks % rows, positions, channels)
    return cells, (positions < length) & (channels < CHANNELS), block


@triton.jit
def _at(tensor: Value, cells: Value) -> Value:
    base, strides = tensor
    start = base + cells[0] * strides[0] + cells[1] * strides[1]
    return start + cells[2] * strides[2] + cells[3] * strides[3]


@triton.jit
def _load(tensor: Value, cells: Value, inside: Value) -> Value:
    return tl.load(_at(tensor, cells), mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _store(tensor: Value, cells: Value, inside: Value, values: Value) -> None:
    addresses = _at(tensor, cells)
    tl.store(addresses, values.to(addresses.dtype.element_ty), mask=inside)


@triton.jit
def _by_channel(vector: Value, cells: Value, CHANNELS: tl.constexpr) -> Value:
    addresses = vector[0] + cells[3] * vector[1][0]
    return tl.load(addresses, mask=cells[3] < CHANNELS, other=0.0).to(tl.float32)


@triton.jit
def _store_sum(
    sums: Value, block: Value, part: tl.constexpr, cells: Value, values: Value,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Into `sums` [blocks, parts, channel]."""
    addresses = sums[0] + block * sums[1][0] + part * sums[1][1] + cells[3]
    tl.store(addresses, tl.sum(values, 0)[None, :], mask=cells[3] < CHANNELS)


@triton.jit
def _standardized(
    x: Value, cells: Value, inside: Value, eps: Value, CHANNELS: tl.constexpr
) -> Value:
    values = _load(x, cells, inside)
    centred = tl.where(inside, values - tl.sum(values, 1)[:, None] / CHANNELS, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / CHANNELS + eps)
    return centred * inverse_std, inverse_std


@triton.jit(do_not_specialize=["rows"])
def normalize(
    x: Value, weight: Value, bias: Value, out: Value, eps: Value, rows: Value, length: Value,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    cells, inside, _ = _locate(rows, length, CHANNELS, BLOCK, WIDTH)
    standard, _inverse_std = _standardized(x, cells, inside, eps, CHANNELS)
    scaled = standard * _by_channel(weight, cells, CHANNELS)
    _store(out, cells, inside, scaled + _by_channel(bias, cells, CHANNELS))


@triton.jit(do_not_specialize=["rows"])
def normalize_backward(
    d_out: Value, x: Value, weight: Value, carried: Value, d_x: Value, sums: Value, eps: Value,
    rows: Value, length: Value, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """The moments are found again, which costs no memory traffic."""
    cells, inside, block = _locate(rows, length, CHANNELS, BLOCK, WIDTH)
    standard, inverse_std = _standardized(x, cells, inside, eps, CHANNELS)
    d_normed = _load(d_out, cells, inside)
    _store_sum(sums, block, 0, cells, d_normed * standard, CHANNELS)
    _store_sum(sums, block, 1, cells, d_normed, CHANNELS)
    d_standard = d_normed * _by_channel(weight, cells, CHANNELS)
    along_mean = tl.sum(d_standard, 1)[:, None] / CHANNELS
    along_spread = tl.sum(d_standard * standard, 1)[:, None] / CHANNELS
    gradient = (d_standard - along_mean - standard * along_spread) * inverse_std
    if carried is not None:
        gradient += _load(carried, cells, inside)
    _store(d_x, cells, inside, gradient)


@triton.jit
def _weighted(
    values: Value, by_position: Value, draws: Value, active: Value, rate: Value, scale: Value,
    cells: Value, inside: Value, length: Value,
) -> Value:  # fmt: skip
    values *= scale
    if by_position is not None:
        addresses = _at(by_position, (cells[0], cells[1], cells[2], 0))
        values *= tl.load(addresses, mask=cells[2] < length, other=0).to(tl.float32)
    if draws is not None:
        values *= tl.where(_load(draws, cells, inside) >= rate, 1.0 / (1.0 - rate), 0.0)
    if active is not None:
        values = tl.where(_load(active, cells, inside) > 0.0, values, 0.0)
    return values


@triton.jit(do_not_specialize=["rows"])
def combine(
    out: Value, x: Value, update: Value, gate: Value, by_position: Value, draws: Value,
    active: Value, rate: Value, scale: Value, rows: Value, length: Value,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    cells, inside, _ = _locate(rows, length, CHANNELS, BLOCK, WIDTH)
    values = _load(update, cells, inside)
    values = _weighted(values, by_position, draws, active, rate, scale, cells, inside, length)
    if gate is not None:
        values *= tl.sigmoid(_load(gate, cells, inside))
    if x is not None:
        values += _load(x, cells, inside)
    _store(out, cells, inside, values)


@triton.jit(do_not_specialize=["rows"])
def combine_backward(
    d_out: Value, d_update: Value, d_gate: Value, sums: Value, update: Value, gate: Value,
    by_position: Value, draws: Value, active: Value, rate: Value, scale: Value, rows: Value,
    length: Value, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    cells, inside, block = _locate(rows, length, CHANNELS, BLOCK, WIDTH)
    gradient = _load(d_out, cells, inside)
    gradient = _weighted(gradient, by_position, draws, active, rate, scale, cells, inside, length)
    if gate is not None:
        opening = tl.sigmoid(_load(gate, cells, inside))
        gradient *= opening
        of_gate = gradient * _load(update, cells, inside) * (1.0 - opening)
        _store(d_gate, cells, inside, of_gate)
        _store_sum(sums, block, 1, cells, of_gate, CHANNELS)
    _store(d_update, cells, inside, gradient)
    _store_sum(sums, block, 0, cells, gradient, CHANNELS)
