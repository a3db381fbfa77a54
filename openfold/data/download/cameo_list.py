"""Which chains validate: the user's list, a server's, or the frozen one that ships with us."""

import datetime
import logging
import re
from pathlib import Path

from openfold.data.download.items import Request
from openfold.data.download.mirrors import PUBLIC_SOURCES
from openfold.data.download.openproteinset import MAX_LIST_BYTES, pdb_name, pdb_names
from openfold.data.readers.lists import read_groups, read_names
from openfold.errors import InputError
from openfold.files import read_json, read_text
from openfold.resources import CAMEO_TARGETS

logger = logging.getLogger(__name__)

_FROZEN_MAX_LENGTH = 700
_PERIOD_DAYS = {"1-week": 7, "1-month": 30, "3-months": 92, "6-months": 183, "1-year": 365}
_WEEK = re.compile(r"\d{4}-\d\d-\d\d")


def read_target_list(path: Path) -> list[str]:
    """Chains or entries: as any list of names, with or without weeks, or as CAMEO's own JSON."""
    if '"aaData"' in read_text(path, MAX_LIST_BYTES):
        names = _cameo_names(path)
    else:
        names = [name for name in read_names(path) if not _WEEK.fullmatch(name)]
    if not names:
        raise InputError(f"{path} lists no targets.")
    return pdb_names(names, path)


def period_targets(request: Request) -> list[str]:
    """A list from a server is saved, so that the validation set stays the same from run to run."""
    period, end = request.cameo_period, request.cameo_end_date
    saved, frozen = f"cameo/targets_{period}_{end}.json", _frozen_targets(period, end)
    is_mirrored = request.mirrors.bases["cameo"] != PUBLIC_SOURCES["cameo"]
    if is_mirrored or not frozen or (request.root / saved).exists():
        pages = request.mirrors.urls("cameo", f"modeling/targets/{period}/ajax/")
        try:
            return _served_targets(request, tuple(f"{page}?to_date={end}" for page in pages), saved)
        except InputError as error:
            if not frozen:
                raise InputError(
                    f"{error}\n    CAMEO no longer serves its lists, and the bundled one covers "
                    "the three months to 2022-01-16. Give your own with --cameo_targets FILE."
                ) from error
            logger.warning("CAMEO: using the bundled list (%s)", error)
    if request.cameo_max_length is None or request.cameo_max_length > _FROZEN_MAX_LENGTH:
        logger.warning(
            "--cameo_max_seqlen adds no target: those of the bundled list have up to %d residues.",
            _FROZEN_MAX_LENGTH,
        )
    return frozen


def _frozen_targets(period: str, end: datetime.date) -> list[str]:
    """The targets of the period, or none unless the bundled list has every week of it."""
    weeks = {
        datetime.date.fromisoformat(week).toordinal(): names
        for week, *names in read_groups(CAMEO_TARGETS)
    }
    last = end.toordinal()
    first = last - _PERIOD_DAYS[period] + 1
    if first <= min(weeks) - 7 or last >= max(weeks) + 7:
        return []
    return sorted(name for day, names in weeks.items() if first <= day <= last for name in names)


def _served_targets(request: Request, urls: tuple[str, ...], saved: str) -> list[str]:
    path = request.fetch_now(urls, saved)
    try:
        names = sorted(filter(None, map(pdb_name, _cameo_names(path))))
    except InputError:
        names = []
    if not names:
        path.unlink()
        raise InputError(f"{urls[0]} lists no targets.")
    return list(dict.fromkeys(names))


def _cameo_names(path: Path) -> list[str]:
    content = read_json(path, MAX_LIST_BYTES)
    try:
        return [f"{row['pdbid']}_{row['pdbid_chain']}" for row in content["aaData"]]
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: each row of aaData needs a pdbid and a pdbid_chain.") from error
