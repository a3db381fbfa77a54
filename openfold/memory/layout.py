"""How a training step is spread over ranks, and what each rank holds beside activations."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    world_size: int = 1
    local_ranks: int = 1  # on one node
    accumulation: int = 1
    zero_stage: int = 0
    offload_optimizer: bool = False
    bucket_elements: int | None = None  # in ZeRO's reduce buckets together; None is one whole model
    sample_shards: int = 1  # ranks that hold one sample

    @classmethod
    def of_shards(cls, shards: int) -> "Layout":
        """That of a prediction."""
        return cls(world_size=shards, local_ranks=shards, sample_shards=shards)

    @property
    def gradients_arrive_late(self) -> bool:
        """Whether gradients take up memory only as the backward pass frees activations."""
        alone = self.world_size == 1 and not self.zero_stage
        return self.accumulation == 1 and (alone or self.zero_stage == 1)


@dataclass(frozen=True)
class Footprint:
    """The parts of one rank's peak, in bytes."""

    parameters: int
    gradients: int = 0
    optimizer: int = 0
    ema: int = 0
    buckets: int = 0
    activations: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def training_state(layout: Layout, parameters: int, trained: int, device_type: str) -> Footprint:
    """Everything but the activations, from the bytes of all parameters and of the trained ones."""
    if not layout.zero_stage:
        buckets = trained if layout.world_size > 1 else 0
        return Footprint(parameters, trained, 2 * trained, trained, buckets)
    offloaded = layout.offload_optimizer and device_type != "cpu"
    shard = 0 if offloaded else -(-trained // layout.world_size)
    buckets = 4 * layout.bucket_elements if layout.bucket_elements else trained
    gradients = shard if layout.zero_stage == 2 else trained + shard * (layout.accumulation > 1)
    # Beside Adam's two moments, ZeRO keeps a master copy of its shard, even in fp32.
    return Footprint(parameters, gradients, 3 * shard, trained, min(buckets, 2 * trained))
