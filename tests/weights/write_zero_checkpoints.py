"""One rank of a DeepSpeed job that saves a checkpoint at each ZeRO stage: RANK FOLDER."""

import sys
from pathlib import Path

import deepspeed
import torch
from torch import nn

from tests.weights.layouts import micro_model

RANKS = 2


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = micro_model(seed=1)


def main(rank, folder):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need a compiler.
    rendezvous = f"file://{folder}/rendezvous"
    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=RANKS)
    for stage in (2, 3):
        module = Wrapper()
        settings = {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": stage == 2},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000},
        }
        optimizer = torch.optim.Adam(module.parameters())
        engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=settings)
        if stage == 2:  # Undo the rounding to bf16 in the optimizer's shards, and only there.
            masters = micro_model(seed=1).state_dict()
            for name, parameter in module.model.named_parameters():
                deepspeed.utils.safe_set_full_fp32_param(parameter, masters[name])
        average = {"params": micro_model(seed=2).state_dict(), "decay": 0.999}
        engine.save_checkpoint(folder / f"stage{stage}", "checkpoint", {"ema": average})
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
