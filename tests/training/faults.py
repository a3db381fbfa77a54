"""Things that go wrong inside a rank. Each is a `prepare` function for `jobs.Job`."""

import itertools
import os
import resource
import signal
import time
from contextlib import contextmanager

import torch

from openfold.data.loading.batches import TrainBatches
from openfold.errors import InputError
from openfold.model.model import AlphaFold
from openfold.training.module import AlphaFoldModule


def before_step(step, action, patch=setattr):
    """Call `action(module)` as that step (from 1) begins."""
    original = AlphaFoldModule.training_step

    def training_step(module, data, *rest):
        if module.progress.step + 1 == step:
            action(module)
        return original(module, data, *rest)

    patch(AlphaFoldModule, "training_step", training_step)


def nan_in_steps(plan, victim, rank):
    """`plan` maps a step to "forward" or "backward". One pass of one rank is hit in each."""

    def arm(kind):
        def poison(_layer, _inputs, output):
            if torch.is_grad_enabled():
                handle.remove()
                if kind == "forward":
                    return output * float("nan")
                output.register_hook(lambda gradient: gradient * float("nan"))
            return output

        def action(module):
            nonlocal handle
            handle = module.model.aux_heads.distogram.register_forward_hook(poison)

        handle = None
        return action

    if rank == victim:
        for step, kind in plan.items():
            before_step(step, arm(kind))


def count_forward_passes(folder, rank):
    original = AlphaFold.forward

    def forward(model, batch):
        if model.training:
            with open(folder / f"passes.{rank}", "a") as stream:
                stream.write(".")
        return original(model, batch)

    AlphaFold.forward = forward


def signal_at(step, number, victims, rank):
    if rank in victims:
        before_step(step, lambda _module: os.kill(os.getpid(), number))


def stall_at(step, victim, rank):
    if rank == victim:
        before_step(step, lambda _module: time.sleep(3600))


def killed_while_saving(step, rank):
    original = torch.save

    def save(content, stream):
        original(content, stream)
        if content.get("global_step") == step:
            stream.truncate(stream.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save


def disk_fills_at(step, rank):
    """The kernel refuses to let any file pass 50 kB."""
    limit = (50_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1])
    before_step(step, lambda _module: resource.setrlimit(resource.RLIMIT_FSIZE, limit))


@contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def no_data_from(step, victim, rank):
    original = TrainBatches.__getitem__

    def batch(batches, number):
        if rank == victim and number + 1 >= step:
            raise InputError("This node has lost its data.")
        return original(batches, number)

    TrainBatches.__getitem__ = batch


def fault_in(owner, method, call, victim, rank):
    """That call (from 1) of the method raises, as a mistake in an edit would."""
    original, calls = getattr(owner, method), itertools.count(1)

    def faulty(*arguments, **options):
        if rank == victim and next(calls) == call:
            raise ZeroDivisionError("a fault")
        return original(*arguments, **options)

    setattr(owner, method, faulty)


def record_samples(folder, rank):
    """Note each sample's step, chain, crop and recycles."""
    original = AlphaFoldModule.training_step

    def training_step(module, data, *rest):
        with open(folder / f"samples.{rank}", "a") as stream:
            for batch in data.micro_batches:
                for name, residues in zip(batch.names, batch.tensors["residue_index"], strict=True):
                    print(module.progress.step, name, int(residues[0]), batch.passes, file=stream)
        return original(module, data, *rest)

    AlphaFoldModule.training_step = training_step


def recorded_samples(folder):
    return sorted(line for f in folder.glob("samples.*") for line in f.read_text().splitlines())


def together(functions, rank):
    for function in functions:
        function(rank)
