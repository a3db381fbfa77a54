"""Triton kernels for softmax(q k^T + bias) v, the core of Algorithms 7, 8, 13 and 14.

The logits exist one block at a time. The forward pass keeps each query's log-sum-exp, from which
the three backward kernels rebuild the weights. `scale` multiplies q, and the sigmoid of `gate`, if
one is given, the result. Every output element is written by one program, so there are no atomics
and the gradients are reproducible.

Each tensor comes with its strides. Indices are widened to 64 bits before they meet a stride,
because the pair representation of a long chain has more than 2^31 elements. Grids have one axis,
because CUDA caps the other two at 65,535.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Value: TypeAlias = tl.core.base_value  # a scalar, a block, or a tuple such as (pointer, strides)

# Logits are kept in base 2, which is what the hardware exponentiates.
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _locate(rows: Value, heads: Value, length: Value, BLOCK: tl.constexpr) -> Value:
    """This program's (batch, row, head) and positions. Neighbours share a head's bias in cache."""
    program = tl.program_id(0).to(tl.int64)
    blocks = (length + BLOCK - 1) // BLOCK
    sequence = program // blocks
    where = (sequence // rows // heads, sequence % rows, sequence // rows % heads)
    return where, program % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _at(tensor: Value, where: Value, positions: Value) -> Value:
    """Addresses in a tensor whose first axes are [batch, rows, heads, length]."""
    base, strides = tensor
    start = base + where[0] * strides[0] + where[1] * strides[1] + where[2] * strides[2]
    return start + positions * strides[3]


@triton.jit
def _load(
    tensor: Value, where: Value, positions: Value, length: Value, DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Value:  # fmt: skip
    """A [positions, WIDTH] block, zero past the length and past the head's DIM channels."""
    channels = tl.arange(0, WIDTH)[None, :]
    inside = (positions[:, None] < length) & (channels < DIM)
    return tl.load(_at(tensor, where, positions[:, None]) + channels, mask=inside, other=0.0)


@triton.jit
def _store(
    tensor: Value, where: Value, positions: Value, length: Value, block: Value, DIM: tl.constexpr
) -> None:
    channels = tl.arange(0, block.shape[1])[None, :]
    inside = (positions[:, None] < length) & (channels < DIM)
    addresses = _at(tensor, where, positions[:, None]) + channels
    tl.store(addresses, block.to(addresses.dtype.element_ty), mask=inside)


@triton.jit
def _load_bias(bias: Value, where: Value, queries: Value, keys: Value, length: Value) -> Value:
    addresses = _at(bias, where, queries) + keys * bias[1][4]
    return tl.load(addresses, mask=(queries < length) & (keys < length), other=0.0).to(tl.float32)


@triton.jit
def _logits(
    products: Value, bias: Value, mask: Value, where: Value, queries: Value, keys: Value,
    length: Value,
) -> Value:  # fmt: skip
    """Base-2 logits, -inf at masked keys. `queries` and `keys` broadcast to `products`."""
    keep = keys < length
    if bias is not None:
        products += _load_bias(bias, where, queries, keys, length)
    if mask is not None:
        keep = keep & (tl.load(_at(mask, where, keys), mask=keep, other=0) != 0)
    return tl.where(keep, products * LOG2_E, float("-inf"))


@triton.jit(do_not_specialize=["rows", "heads"])
def forward(
    q: Value, k: Value, v: Value, bias: Value, mask: Value, gate: Value, out: Value,
    log_total: Value, scale: Value, rows: Value, heads: Value, length: Value,
    DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One block of queries against all keys, with a running softmax."""
    where, queries = _locate(rows, heads, length, BLOCK)
    q_block = _load(q, where, queries, length, DIM, WIDTH)
    # A finite start keeps a block of masked keys from giving -inf minus -inf.
    highest = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.full([BLOCK], 0.0, tl.float32)
    weighted = tl.full([BLOCK, WIDTH], 0.0, tl.float32)
    for start in range(0, length, BLOCK):
        keys = start + tl.arange(0, BLOCK).to(tl.int64)
        k_block = _load(k, where, keys, length, DIM, WIDTH)
        v_block = _load(v, where, keys, length, DIM, WIDTH)
        products = tl.dot(q_block, tl.trans(k_block), input_precision=PRECISION) * scale
        logits = _logits(products, bias, mask, where, queries[:, None], keys[None, :], length)
        new_highest = tl.maximum(highest, tl.max(logits, 1))
        weights = tl.exp2(logits - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        highest = new_highest
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(v_block.dtype), v_block, weighted * decay[:, None], input_precision=PRECISION
        )
    total = tl.where(total == 0.0, 1.0, total)  # every key masked: zero output, zero gradients
    weighted /= total[:, None]
    if gate is not None:
        weighted *= tl.sigmoid(_load(gate, where, queries, length, DIM, WIDTH).to(tl.float32))
    _store(out, where, queries, length, weighted, DIM)
    tl.store(_at(log_total, where, queries), highest + tl.log2(total), mask=queries < length)


@triton.jit
def _per_query(tensor: Value, where: Value, queries: Value, length: Value) -> Value:
    return tl.load(_at(tensor, where, queries), mask=queries < length, other=0.0)


@triton.jit(do_not_specialize=["rows", "heads"])
def query_gradient(
    q: Value, k: Value, v: Value, bias: Value, mask: Value, d_out: Value, log_total: Value,
    baseline: Value, out: Value, d_q: Value, gate: Value, d_gate: Value, d_ungated: Value,
    scale: Value, rows: Value, heads: Value, length: Value,
    DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """For the other two it also writes `baseline`, the term out . d_out of softmax's gradient,
    which a gate does not change, and with a gate `d_ungated`, which is their `d_out`."""
    where, queries = _locate(rows, heads, length, BLOCK)
    q_block = _load(q, where, queries, length, DIM, WIDTH)
    d_out_block = _load(d_out, where, queries, length, DIM, WIDTH)
    out_block = _load(out, where, queries, length, DIM, WIDTH)
    along_out = out_block.to(tl.float32) * d_out_block.to(tl.float32)
    baselines = tl.sum(along_out, 1)
    if gate is not None:
        opening = tl.sigmoid(_load(gate, where, queries, length, DIM, WIDTH).to(tl.float32))
        _store(d_gate, where, queries, length, along_out * (1.0 - opening), DIM)
        d_out_block = (d_out_block.to(tl.float32) * opening).to(q_block.dtype)
        _store(d_ungated, where, queries, length, d_out_block, DIM)
    tl.store(_at(baseline, where, queries), baselines, mask=queries < length)
    log_totals = _per_query(log_total, where, queries, length)
    d_q_block = tl.full([BLOCK, WIDTH], 0.0, tl.float32)
    for start in range(0, length, BLOCK):
        keys = start + tl.arange(0, BLOCK).to(tl.int64)
        k_block = _load(k, where, keys, length, DIM, WIDTH)
        v_block = _load(v, where, keys, length, DIM, WIDTH)
        products = tl.dot(q_block, tl.trans(k_block), input_precision=PRECISION) * scale
        logits = _logits(products, bias, mask, where, queries[:, None], keys[None, :], length)
        d_weights = tl.dot(d_out_block, tl.trans(v_block), input_precision=PRECISION)
        d_logits = tl.exp2(logits - log_totals[:, None]) * (d_weights - baselines[:, None])
        d_q_block = tl.dot(
            d_logits.to(k_block.dtype), k_block, d_q_block, input_precision=PRECISION
        )
    _store(d_q, where, queries, length, d_q_block * scale, DIM)


@triton.jit(do_not_specialize=["rows", "heads"])
def key_value_gradient(
    q: Value, k: Value, v: Value, bias: Value, mask: Value, d_out: Value, log_total: Value,
    baseline: Value, d_k: Value, d_v: Value, scale: Value, rows: Value, heads: Value, length: Value,
    DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One block of keys against all queries. Blocks are [keys, queries], to spare transposes."""
    where, keys = _locate(rows, heads, length, BLOCK)
    k_block = _load(k, where, keys, length, DIM, WIDTH)
    v_block = _load(v, where, keys, length, DIM, WIDTH)
    d_k_block = tl.full([BLOCK, WIDTH], 0.0, tl.float32)
    d_v_block = tl.full([BLOCK, WIDTH], 0.0, tl.float32)
    for start in range(0, length, BLOCK):
        queries = start + tl.arange(0, BLOCK).to(tl.int64)
        q_block = _load(q, where, queries, length, DIM, WIDTH)
        d_out_block = _load(d_out, where, queries, length, DIM, WIDTH)
        products = tl.dot(k_block, tl.trans(q_block), input_precision=PRECISION) * scale
        logits = _logits(products, bias, mask, where, queries[None, :], keys[:, None], length)
        weights = tl.exp2(logits - _per_query(log_total, where, queries, length)[None, :])
        d_v_block = tl.dot(
            weights.to(q_block.dtype), d_out_block, d_v_block, input_precision=PRECISION
        )
        d_weights = tl.dot(v_block, tl.trans(d_out_block), input_precision=PRECISION)
        d_logits = weights * (d_weights - _per_query(baseline, where, queries, length)[None, :])
        d_k_block = tl.dot(
            d_logits.to(q_block.dtype), q_block, d_k_block, input_precision=PRECISION
        )
    _store(d_k, where, keys, length, d_k_block * scale, DIM)
    _store(d_v, where, keys, length, d_v_block, DIM)


@triton.jit(do_not_specialize=["groups", "rows", "heads"])
def bias_gradient(
    q: Value, k: Value, v: Value, bias: Value, mask: Value, d_out: Value, log_total: Value,
    baseline: Value, d_bias: Value, scale: Value, groups: Value, rows: Value, heads: Value,
    length: Value, DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One block of `d_bias` [batch, groups, heads, length, length], summed over a group of rows."""
    blocks = (length + BLOCK - 1) // BLOCK
    slot, keys = _locate(groups * blocks, heads, length, BLOCK)
    batch, group, head = slot[0], slot[1] // blocks, slot[2]
    queries = slot[1] % blocks * BLOCK + tl.arange(0, BLOCK)
    bias_block = _load_bias(bias, (batch, 0, head), queries[:, None], keys[None, :], length)
    d_logits = tl.full([BLOCK, BLOCK], 0.0, tl.float32)
    for step in range((rows - group + groups - 1) // groups):
        where = (batch, group + step * groups, head)
        q_block = _load(q, where, queries, length, DIM, WIDTH)
        k_block = _load(k, where, keys, length, DIM, WIDTH)
        v_block = _load(v, where, keys, length, DIM, WIDTH)
        d_out_block = _load(d_out, where, queries, length, DIM, WIDTH)
        products = tl.dot(q_block, tl.trans(k_block), input_precision=PRECISION) * scale
        products += bias_block
        logits = _logits(products, None, mask, where, queries[:, None], keys[None, :], length)
        weights = tl.exp2(logits - _per_query(log_total, where, queries, length)[:, None])
        d_weights = tl.dot(d_out_block, tl.trans(v_block), input_precision=PRECISION)
        d_logits += weights * (d_weights - _per_query(baseline, where, queries, length)[:, None])
    addresses = _at(d_bias, (batch, group, head), queries[:, None]) + keys[None, :]
    tl.store(addresses, d_logits, mask=(queries[:, None] < length) & (keys[None, :] < length))
