"""Rules of thumb for cards and links: what large kernels and transfers reach in practice."""

from typing import NamedTuple

GPUS_PER_NODE = 8
SHORTEST_KERNEL = 5e-6
# Of one collective among a node's GPUs, and of each hop of a tree across nodes.
NODE_LATENCY, NETWORK_LATENCY = 15e-6, 30e-6


class Card(NamedTuple):
    memory: float
    bytes_per_second: float
    half_flops: float  # in bf16 or fp16
    single_flops: float
    nvlink: float  # bytes a second that it sends to the other cards of its node


CARDS = {
    "A100-40GB": Card(40e9, 1.4e12, 250e12, 18e12, 230e9),
    "A100-80GB": Card(80e9, 1.8e12, 250e12, 18e12, 230e9),
    "H100": Card(80e9, 3e12, 700e12, 55e12, 360e9),
    "H200": Card(141e9, 4.3e12, 700e12, 55e12, 360e9),
}
# Bytes a second that a node sends to the others. InfiniBand has an adapter for each GPU.
LINKS = {
    **{f"ib{gbit}": 0.9 * GPUS_PER_NODE * gbit * 1e9 / 8 for gbit in (100, 200, 400)},
    **{f"ethernet{gbit}": 0.7 * gbit * 1e9 / 8 for gbit in (25, 100)},
}
