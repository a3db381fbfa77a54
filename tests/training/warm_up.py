"""Imported by the server that ranks are forked from. It does once what each would begin with."""

import gc
import os

import torch

from openfold.data.cache.fillers import code_digest
from openfold.execution.report import fusable_layers
from openfold.model.model import AlphaFold
from openfold.ops.checking import Place
from tests.support import micro_config

torch.set_num_threads(1)  # a pool of threads does not survive a fork
code_digest()
_model = AlphaFold(micro_config())
if not os.path.exists("/dev/nvidiactl"):  # nor do the threads that autograd starts for a GPU
    for _dtype in (torch.float32, torch.bfloat16, torch.float16):
        fusable_layers(_model, Place(torch.device("cpu"), _dtype))
gc.freeze()  # or each rank would copy every page that the collector visits
