"""The most that a setting, a flag or a file of settings may be: far above any real run."""

from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from openfold.allowed import MOST_WHOLE, shown
from openfold.errors import InputError

MAX_FILE_BYTES = 1 << 20  # a run's config.json has 12 kB
MAX_ASSIGNMENT_LENGTH = 1 << 16
MAX_KEYS = 5000
MAX_DIGITS = 4300  # as many as Python reads
MAX_DEPTH = 16
TOO_DEEP = f"nested more than {MAX_DEPTH} deep."

# By the last word of a setting, or a flag's name. Time or memory grows with each of these.
_MOST = {
    "no_*blocks no_*layers no_heads* no_*points *transition_n num_blocks": 1024,
    "max_recycling_iters num_recycles max_templates num_workers devices sample_shards": 1024,
    "c_* no_bins num_classes relpos_k max_relative_chain lora_rank": 16_384,
    "batch_size accumulate_grad_batches num_nodes num_seeds min_template_age_days": 100_000,
    "crop_size residues predict longest rows repeats": 100_000,
    "max_msa_clusters max_extra_msa max_iterations multimer_ri_gap": 2**31 - 1,
    "blocks threads workers cpus": 4096,
    "rank_timeout": 10**9,
    "seed": 2**64 - 1,
    "data_random_seed": 2**128,
}


@cache
def _most(name: str) -> int | None:
    limits = (n for names, n in _MOST.items() if any(fnmatchcase(name, x) for x in names.split()))
    return next(limits, None)


def check_depth(parsed: Any) -> None:
    """Level by level, since comparing or printing a deep value would run out of stack."""
    level = [parsed]
    for _ in range(MAX_DEPTH + 1):
        nested = [x for x in level if isinstance(x, dict | list)]
        level = [item for x in nested for item in (x.values() if isinstance(x, dict) else x)]
    if nested:
        raise InputError(TOO_DEEP)


def check_size(name: str, value: Any, title: str) -> None:
    """`name` is a dotted key or a flag's name, and `title` what the message calls it."""
    most = _most(name.rpartition(".")[2])
    for number in value if isinstance(value, list) else [value]:
        is_limited = type(number) is int or (most and type(number) is float)
        if is_limited and abs(number) > (limit := most or MOST_WHOLE):
            raise InputError(f"{title} is {shown(number)}, beyond the limit of {limit:,}.")
