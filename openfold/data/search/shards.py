"""Which share of the work a job takes."""

from collections.abc import Mapping

from openfold.errors import InputError


def choose_shard(
    index: int | None, count: int | None, environment: Mapping[str, str]
) -> tuple[int, int]:
    """This job's shard and the number of shards, from the flags or from SLURM."""
    task = environment.get("SLURM_ARRAY_TASK_ID")
    if index is None and task is not None:
        if count is None:
            return _array_shard(int(task), environment)
        index = int(task) % count
    if index is None and count is None:
        return 0, 1
    if index is None or count is None or not 0 <= index < count:
        raise InputError("Give --num_shards N together with a --shard_index from 0 to N - 1.")
    return index, count


def _array_shard(task: int, environment: Mapping[str, str]) -> tuple[int, int]:
    first, last, count, step = (
        int(environment.get(f"SLURM_ARRAY_TASK_{name}", default))
        for name, default in (("MIN", 0), ("MAX", 0), ("COUNT", 0), ("STEP", 1))
    )
    tasks = range(first, last + 1, max(step, 1))
    if len(tasks) != count or task not in tasks:
        raise InputError(
            "The tasks of this SLURM array are not evenly spaced. Give --num_shards, and each "
            "task takes the shard of its id."
        )
    return tasks.index(task), count
