"""What is left to fetch of each part, how large it is, and whether it fits."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from openfold.data.download.client import NotFoundError
from openfold.data.download.items import Item, Request
from openfold.data.download.parts import Planner
from openfold.data.download.transfer import RemoteFile, remote_size
from openfold.errors import InputError


@dataclass
class Plan:
    """`space` counts archives and their content, since both exist while one is unpacked.

    `needed` is what the part lacks to be whole; None if not even that could be found out.
    """

    name: str
    items: list[Item] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    done: int = 0
    absent: int = 0
    unsized: int = 0
    transfer: int = 0
    space: int = 0
    needed: list[Item] | None = None

    def add(self, item: Item, sizes: Sequence[int | None]) -> None:
        self.items.append(item)
        for file, size in zip(item.files, sizes, strict=True):
            if size is None:
                self.unsized += 1
                continue
            left = (
                0 if item.local_copy or file.is_complete else max(size - file.bytes_received(), 0)
            )
            self.transfer += left
            self.space += left + (int(size * item.unpacking.expansion) if item.unpacking else 0)

    def describe(self) -> str:
        notes = {
            "already here": self.done,
            "not on the server": self.absent,
            "of unknown size": self.unsized,
            "failed": len(self.failures),
        }
        note = ", ".join(f"{count:,} {text}" for text, count in notes.items() if count)
        sizes = format_size(self.transfer), format_size(self.space)
        return _table_row(self.name, f"{len(self.items):,}", *sizes, note)


def make_plan(name: str, planner: Planner, request: Request) -> Plan:
    """A failure is recorded and not raised, so that one dead server does not stop the others."""
    plan = Plan(name)
    try:
        items = planner(request)
    except InputError as error:
        plan.failures.append(f"{name}: {error}")
        return plan
    pending = [item for item in items if not item.is_done]
    plan.done = len(items) - len(pending)
    unlisted = [file for item in pending for file in item.files if file.size is None]
    answers = request.in_parallel(lambda file: _size_or_error(request, file), unlisted)
    announced = dict(zip(unlisted, answers, strict=True))
    plan.needed = []
    for item in pending:
        sizes = [announced[file] if file.size is None else file.size for file in item.files]
        failure = next((size for size in sizes if isinstance(size, InputError)), None)
        if failure is None:
            plan.add(item, [size for size in sizes if not isinstance(size, InputError)])
        elif item.optional and isinstance(failure, NotFoundError):
            plan.absent += 1
            continue
        else:
            plan.failures.append(f"{name}: {failure}")
        if not item.is_extra:
            plan.needed.append(item)
    return plan


def _size_or_error(request: Request, file: RemoteFile) -> int | InputError | None:
    try:
        return file.path.stat().st_size if file.is_complete else remote_size(request.client, file)
    except InputError as error:
        return error


def describe(plans: Sequence[Plan], root: Path) -> str:
    transfer, space = sum(p.transfer for p in plans), sum(p.space for p in plans)
    count, free = sum(len(p.items) for p in plans), format_size(free_bytes(root))
    total = _table_row(
        "total", f"{count:,}", format_size(transfer), format_size(space), f"{free} free"
    )
    header = _table_row("part", "files", "download", "disk", "")
    return "\n".join([header, *(plan.describe() for plan in plans), total])


def check_space(plans: Sequence[Plan], root: Path) -> None:
    needed, free = sum(plan.space for plan in plans), free_bytes(root)
    if needed > free:
        raise InputError(
            f"{root} has {format_size(free)} free, and this needs up to {format_size(needed)}. "
            "Fetch fewer parts at a time, or pass --skip_space_check."
        )


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def _table_row(name: str, count: str, transfer: str, space: str, note: str) -> str:
    return f"{name:<18}{count:>9}{transfer:>11}{space:>11}  {note}".rstrip()
