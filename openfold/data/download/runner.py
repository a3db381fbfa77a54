"""Carry out a download: plan, check the space, fetch in parallel, unpack."""

import errno
import fcntl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path

from tqdm import tqdm

from openfold.data.download import cameo, layout
from openfold.data.download.items import Item, Request
from openfold.data.download.parts import FOLLOW_UPS, PARTS
from openfold.data.download.plan import Plan, check_space, describe, make_plan
from openfold.data.download.transfer import fetch, link_or_copy
from openfold.errors import InputError

# Past this many failures in a part its server is the likely cause, and going on would take days.
_MAX_FAILURES = 50


def preview(request: Request, parts: Sequence[str], space_check: bool) -> list[str]:
    """Print what `download` would fetch, and return what would fail."""
    plans = _announce(request, [make_plan(name, PARTS[name], request) for name in parts])
    if "cameo" in parts or (request.chains and "structures" in parts):
        print("CAMEO's alignments and a chain list's templates are sized once the rest is here.")
    if space_check:
        check_space(plans, request.root)
    return [failure for plan in plans for failure in plan.failures]


def download(request: Request, parts: Sequence[str], space_check: bool) -> list[str]:
    """Fetch all that can be fetched, and return the reasons for what could not."""
    folder = layout.Layout(request.root)
    with _locked(request.root):
        plans = [make_plan(name, PARTS[name], request) for name in parts]
        failures = _carry_out(request, plans, space_check)
        arrived = {plan.name for plan in plans if plan.items or plan.done or not plan.failures}
        for part, label, planner in FOLLOW_UPS:
            if part in arrived:
                try:
                    plan = make_plan(label, planner, request)
                    failures += _carry_out(request, [plan], space_check)
                except InputError as error:  # There is no room for it.
                    failures.append(f"{label}: {error}")
        try:
            cameo.hold_out(request)
        except InputError as error:
            failures.append(f"{layout.TRAIN_FILTER}: {error}")
            folder.note_whole(layout.TRAIN_FILTER, False)
        else:
            folder.note_whole(layout.TRAIN_FILTER, True)
    return failures


def _carry_out(request: Request, plans: list[Plan], space_check: bool) -> list[str]:
    folder = layout.Layout(request.root)
    if any(plan.items or plan.done or plan.absent or plan.failures for plan in plans):
        _announce(request, plans)
    if space_check:
        check_space(plans, request.root)
    for plan in plans:
        # A part that cannot be listed today is as whole as it was, unless other chains are wanted.
        if plan.needed or (plan.needed is None and request.chains):
            folder.note_whole(plan.name, False)
    failures = [failure for plan in plans for failure in plan.failures] + _run(request, plans)
    for plan in plans:
        if plan.needed is not None:
            folder.note_whole(plan.name, all(item.is_done for item in plan.needed))
    return failures


def _announce(request: Request, plans: list[Plan]) -> list[Plan]:
    print(describe(plans, request.root), flush=True)
    return plans


def _run(request: Request, plans: Sequence[Plan]) -> list[str]:
    # Chains with one sequence share their files, which are fetched once.
    groups: dict[tuple[str, ...], tuple[str, list[Item]]] = {}
    for plan in plans:
        for item in plan.items:
            groups.setdefault(item.files[0].urls, (plan.name, []))[1].append(item)
    failures: dict[str, list[str]] = {plan.name: [] for plan in plans}
    total = sum(plan.transfer for plan in plans)
    bar = tqdm(total=total, unit="B", unit_scale=True, disable=None if groups else True)

    def fetch_group(group: tuple[str, list[Item]]) -> tuple[str, Item] | None:
        part, (first, *twins) = group
        if len(failures[part]) >= _MAX_FAILURES:
            return None
        if first.local_copy:
            link_or_copy(first.local_copy, first.files[0].path)
        try:
            for file in first.files:
                fetch(request.client, file, bar.update)
        except InputError as error:
            failures[part].append(str(error))
            return None
        for twin in twins:
            link_or_copy(first.files[0].path, twin.files[0].path)
        return part, first

    with bar, ThreadPool(request.workers) as pool:
        try:
            for part, item in filter(None, pool.imap_unordered(fetch_group, groups.values())):
                if error := _unpack(item):
                    failures[part].append(str(error))
        except BaseException:
            request.client.stopped.set()
            raise
    return [failure for causes in failures.values() for failure in causes]


def _unpack(item: Item) -> InputError | None:
    if item.unpacking is None:
        return None
    archives = [file.path for file in item.files]
    tqdm.write(f"Unpacking {archives[0].name}")
    marker = layout.unpacked_marker(archives[0])
    marker.unlink(missing_ok=True)  # One from an earlier time would vouch for half a folder.
    try:
        item.unpacking.action(archives, item.unpacking.target)
    except InputError as error:
        return error
    marker.touch()
    for archive in archives:
        archive.unlink()
    return None


@contextmanager
def _locked(root: Path) -> Iterator[None]:
    """Two runs in one folder would append to the same partial files."""
    (root / layout.WORK).mkdir(parents=True, exist_ok=True)
    with open(root / layout.WORK / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some cluster file systems have no locks at all.
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InputError(f"Another download is running in {root}.") from error
        yield
