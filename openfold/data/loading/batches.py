"""One rank's batches by number. Any process can build any of them, with the same result."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from ml_collections import ConfigDict

from openfold.data.collate import CompactBatch, collate, largest_sizes
from openfold.data.featurize import Mode, Sample, featurize
from openfold.data.loading.chain_set import ChainSet
from openfold.data.loading.schedule import Draw, Pool, Schedule
from openfold.data.records import ATOMS_PER_RESIDUE, ChainData, ChainStructure, Msa, Templates
from openfold.errors import InputError
from openfold.settings.crop import crop_in_effect

Failures = list[tuple[str, str]]


class TrainBatches:
    """Micro-batch `n` belongs to optimizer step `n // accumulation`."""

    def __init__(
        self,
        sets: Sequence[ChainSet],
        config: ConfigDict,
        seed: int,
        rank: int,
        world_size: int,
        accumulation: int,
    ):
        self.sets, self.config = sets, config
        self.rank, self.world_size, self.accumulation = rank, world_size, accumulation
        loading, train = config.data.data_module.data_loaders, config.data.train
        self.batch_size = loading.batch_size
        # Compiled code serves one shape, so then every batch has the largest.
        self._sizes = largest_sizes(config, "train") if config.globals.compile else None
        crop = crop_in_effect(config, "train")
        self.schedule = Schedule(
            [Pool(s.weights, np.clip(s.lengths, 0, crop)) for s in sets],
            seed,
            global_batch=self.batch_size * world_size * accumulation,
            distillation_prob=train.distillation_prob,
            bucket_by_length=loading.bucket_by_length,
        )

    def __getitem__(self, number: int) -> CompactBatch:
        step, slots = self._place(number)
        recycles = self.config.data.common.max_recycling_iters
        if self.config.data.train.uniform_recycling:
            recycles = self.schedule.recycles(step, recycles)
        draws = self.schedule.draws(step)
        failures: Failures = []
        samples = [
            self._fill_slot(step, slot, draws[slot], recycles + 1, failures) for slot in slots
        ]
        return replace(collate(samples, self._sizes), failures=tuple(failures), step=step)

    def names(self, number: int) -> list[str]:
        """What was drawn for a batch, before any bad chain is replaced."""
        step, slots = self._place(number)
        draws = self.schedule.draws(step)
        return [self.sets[draws[slot].pool].name(draws[slot].item) for slot in slots]

    def _place(self, number: int) -> tuple[int, range]:
        """A batch's step, and its slots in that step's global batch."""
        step, turn = divmod(number, self.accumulation)
        first = (turn * self.world_size + self.rank) * self.batch_size
        return step, range(first, first + self.batch_size)

    def _fill_slot(
        self, step: int, slot: int, drawn: Draw, passes: int, failures: Failures
    ) -> Sample:
        seed, chains = self.schedule.feature_seed(step, slot), self.sets[drawn.pool]
        earlier = len(failures)
        for draw in chain([drawn], self.schedule.replacements(step, slot, drawn)):
            if sample := _attempt(chains, draw.item, self.config, "train", seed, passes, failures):
                return sample
        name, cause = failures[earlier]
        raise InputError(
            f"Nothing in {chains.source.structure_dir} can be trained on: all "
            f"{len(failures) - earlier} chains or complexes tried failed. {name}: {cause}"
        )


class ValidationBatches:
    """Every item once over the ranks, each of which gets the same number of batches."""

    def __init__(self, chains: ChainSet, config: ConfigDict, rank: int, world_size: int):
        self.chains, self.config = chains, config
        self.batch_size = config.data.data_module.data_loaders.batch_size
        if config.data.eval.uniform_recycling:  # the samples of a batch share its passes
            self.batch_size = 1
        self._count = -(-len(chains) // (world_size * self.batch_size))
        # Dealing by length keeps the padding small and the ranks equally busy.
        self._items = np.argsort(chains.lengths, kind="stable")[rank::world_size]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> CompactBatch:
        failures: Failures = []
        samples = []
        for item in self._items_of(number):
            # Seeded by name, a chain's score can be compared between runs and sets.
            seed = zlib.crc32(self.chains.name(item).encode(errors="replace"))
            if sample := _attempt(self.chains, item, self.config, "eval", seed, None, failures):
                samples.append(sample)
        batch = collate(samples) if samples else _filler(self.config)
        return replace(batch, failures=tuple(failures))

    def names(self, number: int) -> list[str]:
        return [self.chains.name(item) for item in self._items_of(number)]

    def _items_of(self, number: int) -> list[int]:
        return self._items[number * self.batch_size :][: self.batch_size].tolist()


def _attempt(
    chains: ChainSet,
    item: int,
    config: ConfigDict,
    mode: Mode,
    seed: int,
    passes: int | None,
    failures: Failures,
) -> Sample | None:
    name, sample = chains.name(item), None
    chains.check_folders()  # before, or the cache would keep that the chain has no templates
    try:
        sample = featurize(chains.load(item), config, mode, seed, passes, name=name)
    except InputError as error:
        failures.append((name, str(error)))
    except Exception as error:  # a fault of the code, which skipping the chain would hide
        error.add_note(f"It was raised while the features of {name} were made.")
        raise
    chains.check_folders()
    return sample


def blank_chain() -> ChainData:
    """A short chain with nothing resolved."""
    sequence = "A" * 8
    mask = np.zeros((len(sequence), ATOMS_PER_RESIDUE), dtype=bool)
    positions = np.zeros((*mask.shape, 3), dtype=np.float32)
    structure = ChainStructure("A", sequence, positions, mask, np.zeros(len(sequence), np.float32))
    msa, templates = Msa.of_query(sequence), Templates.empty(len(sequence))
    return ChainData("filler", "A", sequence, msa, None, templates, structure)


def _filler(config: ConfigDict) -> CompactBatch:
    """A batch of weight 0, for a rank that has nothing to score."""
    batch = collate([featurize([blank_chain()], config, "eval", seed=0)])
    batch.weights.zero_()
    return batch
