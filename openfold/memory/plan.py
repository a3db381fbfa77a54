"""The peak memory of one rank, for each way of running a step."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from torch import nn

from openfold.allowed import AUTO
from openfold.memory.bound import activation_bound
from openfold.memory.layout import Footprint, Layout, training_state
from openfold.memory.synthetic import Shape
from openfold.memory.trace import Network, Trace, Tracer, network_of, policy_on
from openfold.ops.policy import LEAN_TILE_BYTES, ExecutionPolicy

SMALL_TILE_BYTES = 4 * LEAN_TILE_BYTES
SIZE_STEP = 8  # sizes that fit are reported in multiples of this


class Planner:
    """Plans `config.data[mode]` on a kind of device. The mode is "train", "eval" or "predict".

    `model` is the network, if it is not the one that the config builds. `longest` is the length of
    the longest training sample, if that is known.
    """

    def __init__(
        self,
        config: ConfigDict,
        device_type: str,
        layout: Layout | None = None,
        mode: str = "train",
        model: nn.Module | None = None,
        longest: int | None = None,
    ) -> None:
        self.longest = longest
        self._model = model
        self.config, self.device_type, self.mode = config, device_type, mode
        self.layout = layout or Layout()
        self.policy = ExecutionPolicy.from_config(config.globals)
        if mode != "train":
            self.policy = replace(self.policy, keep_intermediates=False)
        self._traces: dict[tuple[ExecutionPolicy, Shape], Trace] = {}

    @cached_property
    def _network(self) -> Network:
        if self._model is None:
            return network_of(self.config, train=self.mode != "predict")
        return Network.of(self._model)

    @cached_property
    def state(self) -> Footprint:
        """What is on the device whatever the batch."""
        parameters, trained, _ = self._network
        if self.mode == "predict":
            return Footprint(parameters)
        return training_state(self.layout, parameters, trained, self.device_type)

    @cached_property
    def _tracer(self) -> Tracer:
        train, shards = self.mode == "train", self.layout.sample_shards
        return Tracer(self.config, self.device_type, train, model=self._model, shards=shards)

    def shape(self, residues: int) -> Shape:
        loaders = self.config.data.data_module.data_loaders
        batch_size = 1 if self.mode == "predict" else loaders.batch_size
        return Shape.largest(self.config, self.mode, residues, batch_size)

    def trace(self, policy: ExecutionPolicy, shape: Shape) -> Trace:
        if (policy, shape) not in self._traces:
            self._traces[policy, shape] = self._tracer.trace(policy, shape)
        return self._traces[policy, shape]

    def footprint(self, policy: ExecutionPolicy, shape: Shape) -> Footprint:
        found, layout = self.trace(policy, shape), self.layout
        activations = found.activations
        if self.mode == "train" and layout.gradients_arrive_late:
            activations = max(0, found.with_gradients - self.state.gradients)
        if self.mode == "train" and self.config.optimizer.get("clip_per_sample"):
            # A sample's gradient in pieces and in one piece, and the sum of the batch so far.
            activations += self._network.trained_bytes * (2 + (shape.batch_size > 1))
        if self.mode == "train" and layout.zero_stage:
            # ZeRO's update flattens its shard of the gradients, which stage 1 has to copy first.
            shard = self.state.optimizer // 3
            activations = max(activations, shard * (2 if layout.zero_stage == 1 else 1))
        return replace(self.state, activations=activations)

    def plainly_fits(self, policy: ExecutionPolicy, shape: Shape, budget: int) -> bool:
        """Whether the upper bound fits, which takes no time to find out."""
        explicit = policy_on(self.device_type, policy)
        if not self._network.is_stock:
            explicit = replace(explicit, backend="reference")
        bound = activation_bound(self.config, explicit, shape, self.mode == "train")
        clipping = 3 * self._network.trained_bytes * self.config.optimizer.get("clip_per_sample", 0)
        return 2 * self.state.total + bound + clipping <= budget

    def fits(self, policy: ExecutionPolicy, shape: Shape, budget: int) -> bool:
        if self.state.total > budget:
            return False
        if self.plainly_fits(policy, shape, budget):
            return True
        # A longer chain that fitted, or a shorter one that did not, settles it without a trace.
        for known_policy, known in self._traces:
            if known_policy == policy and known == replace(shape, residues=known.residues):
                fitted = self.footprint(policy, known).total <= budget
                if fitted == (known.residues >= shape.residues):
                    return fitted
        return self.footprint(policy, shape).total <= budget

    def keeping(self, policy: ExecutionPolicy) -> ExecutionPolicy:
        """`policy` with its intermediates kept, if that is faster here and left to the budget."""
        is_open = self.config.globals.get("keep_intermediates", AUTO) == AUTO
        is_faster = self.device_type != "cpu" and policy.backend != "reference"
        if is_open and is_faster and self.mode == "train" and not policy.chunk_size:
            return replace(policy, keep_intermediates=True)
        return policy

    def checkpointing(self, share: float) -> ExecutionPolicy:
        """The policy that recomputes this share of each stack's blocks."""
        return replace(
            self.keeping(self.policy),
            blocks_per_ckpt=1 if share else None,
            checkpointed_share=share or 1.0,
            offload_activations=False,
        )

    def tile_sizes(self, policy: ExecutionPolicy) -> list[ExecutionPolicy]:
        """`policy`, then the same with ever smaller tiles, unless the user chose the tiles."""
        usual = policy_on(self.device_type, policy).tile_bytes or 0
        sizes = [] if policy.chunk_size else [SMALL_TILE_BYTES, LEAN_TILE_BYTES]
        return [policy, *(replace(policy, tile_bytes=size) for size in sizes if size < usual)]

    def levels(self) -> dict[str, ExecutionPolicy]:
        """The levels of checkpointing, from the fastest to the leanest.

        Between the first two, the peak falls evenly with each block that is checkpointed.
        """
        levels = {"none": self.checkpointing(0), "all": self.checkpointing(1)}
        as_set = replace(levels["all"], keep_intermediates=self.policy.keep_intermediates)
        every_block, *smaller = self.tile_sizes(as_set)
        if every_block != levels["all"]:
            levels["all, in tiles"] = every_block
        if self.device_type != "cpu":  # a CPU has nowhere to offload to, and small tiles already
            leanest = smaller[0] if smaller else every_block
            if smaller:
                levels["all, small tiles"] = leanest
            levels["offload"] = replace(leanest, offload_activations=True)
        return levels

    def largest_crop(self, policy: ExecutionPolicy, shape: Shape, budget: int) -> int | None:
        return self._largest(policy, lambda n: replace(shape, residues=n), shape.residues, budget)

    def largest_msa(self, policy: ExecutionPolicy, shape: Shape, budget: int) -> Shape | None:
        """The most clusters that fit, with the extra rows cut in proportion."""

        def resized(clusters: int) -> Shape:
            extra_rows = max(1, shape.extra_rows * clusters // shape.clusters)
            return replace(shape, clusters=clusters, extra_rows=extra_rows)

        clusters = self._largest(policy, resized, shape.clusters, budget)
        return resized(clusters) if clusters else None

    def _largest(
        self, policy: ExecutionPolicy, resized: Callable[[int], Shape], start: int, budget: int
    ) -> int | None:
        fixed = self.state.total
        return largest_size(
            lambda size: self.footprint(policy, resized(size)).total - fixed, start, budget - fixed
        )


def largest_size(need: Callable[[int], int], start: int, room: int) -> int | None:
    """The largest multiple of `SIZE_STEP` whose `need` is within `room`, to about 2%.

    A trace takes seconds, so each guess comes from a curve through the sizes already tried, and
    two or three are enough. The answer is always one that was found to fit.
    """
    if room <= 0:
        return None
    fitting, too_large, size = 0, math.inf, start
    tried = [(0, 0)]
    while True:
        tried.append((size, max(1, need(size))))
        if tried[-1][1] <= room:
            fitting = size // SIZE_STEP * SIZE_STEP
        else:
            too_large = -(-size // SIZE_STEP) * SIZE_STEP
        guess = _size_at(tried[-3:], room) // SIZE_STEP * SIZE_STEP
        slack = max(1.04, (1 + SIZE_STEP / size) ** 2)  # what the next size is likely to need
        close = fitting == size and guess <= 1.02 * size and slack * tried[-1][1] > room
        if close or too_large - fitting <= SIZE_STEP:
            return fitting or None
        size = int(min(max(guess, fitting + SIZE_STEP), too_large - SIZE_STEP))


def _size_at(tried: list[tuple[int, int]], room: int) -> float:
    """Where the parabola through three points reaches `room`; failing that, a power law."""
    size, needed = tried[-1]
    roots: list[float] = []
    if len(tried) == 3:
        sizes, needs = np.array(tried, float).T
        curve: Any = np.polynomial.Polynomial.fit(sizes, needs / room - 1, 2).trim(1e-9)
        roots = [r.real for r in curve.roots() if not r.imag and curve.deriv()(r.real) > 0]
    return min(roots[0] if roots else size * (room / needed) ** (1 / 1.6), 16 * size)
