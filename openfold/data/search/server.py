"""A client for a ColabFold MSA server. Nothing calls it unless the user names a server."""

import logging
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from openfold.data.download.client import Client, NotFoundError, RateLimitError, RefusedError
from openfold.data.download.tars import TAR_DAMAGE, tar_members
from openfold.data.download.transfer import RemoteFile, fetch
from openfold.data.search.programs import QueryError
from openfold.data.search.rows import Row, read_a3m
from openfold.errors import InputError

logger = logging.getLogger(__name__)

HITS_FILE = "colabfold_hits.a3m"
POLL_SECONDS = 5.0
PATIENCE_SECONDS = 6 * 3600
_RETRIES_ONCE_QUEUED = 12  # About ten minutes: the address is right, and the job is worth a wait.
_MAX_LOST_TICKETS = 10
_MAX_ALIGNMENT_BYTES = 8 << 30
_FIRST_QUERY = 101  # The server's own clients number their queries from here.
# The server takes the twenty amino acids and X. Each letter keeps its column.
_ACCEPTED_LETTERS = str.maketrans("UOBZJ", "CKXXX")
_COLUMNS = re.compile("[A-Z-]*")
_INSERTIONS = re.compile("[a-z]+")


def search(url: str, sequences: Sequence[str], limit: int, scratch: Path) -> list[list[Row]]:
    """Each sequence's hits in the server's databases, at most `limit` from each."""
    logger.warning("Sending %d sequence(s) to %s", len(sequences), url)
    return _hits(url, "msa", "env", sequences, limit, scratch)


def pair(url: str, sequences: Sequence[str], limit: int, scratch: Path) -> list[tuple[Row, ...]]:
    """Up to `limit` sets of hits from one species, with a row for each sequence, or its gaps."""
    logger.warning("Sending %d sequences to %s to be paired", len(sequences), url)
    hits = _hits(url, "pair", "pairgreedy", sequences, limit, scratch)
    if len({len(rows) for rows in hits}) > 1:
        raise QueryError(f"{url} sent paired alignments of different depths.")
    return list(zip(*hits, strict=True))


def _hits(
    url: str, job: str, mode: str, sequences: Sequence[str], limit: int, scratch: Path
) -> list[list[Row]]:
    url, client = url.rstrip("/"), Client(patience=PATIENCE_SECONDS)
    sent = [sequence.translate(_ACCEPTED_LETTERS) for sequence in sequences]
    queries = {str(number): s for number, s in enumerate(dict.fromkeys(sent), _FIRST_QUERY)}
    form = {"q": "".join(f">{n}\n{s}\n" for n, s in queries.items()), "mode": mode}
    ticket = _run_job(client, url, job, form)
    archive = scratch / "result.tar.gz"
    fetch(client, RemoteFile((f"{url}/result/download/{ticket}",), archive))
    try:
        hits = _read_result(archive, queries, limit)
    except TAR_DAMAGE as error:
        raise InputError(f"{url} sent a damaged result: {error}") from error
    except InputError as error:
        raise QueryError(f"{url} sent an unusable alignment: {error}") from error
    if len(hits) < len(queries):
        raise InputError(f"{url} answered for {len(hits)} of {len(queries)} sequences.")
    return [hits[sequence] for sequence in sent]


def _run_job(client: Client, url: str, job: str, form: dict[str, str]) -> str:
    """Submit, wait, and return the finished job's ticket."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    ticket, lost = None, 0
    while time.monotonic() < deadline:
        reply = _poll(client, url, ticket) if ticket else _submit(client, url, job, form)
        status = reply.get("status")
        if status == "ERROR":
            raise QueryError(f"The MSA server {url} could not run the search: status ERROR.")
        if status == "UNKNOWN":
            ticket, lost = None, lost + 1
            if lost > _MAX_LOST_TICKETS:
                raise InputError(f"The MSA server {url} lost the job {lost} times: status UNKNOWN.")
        elif status not in ("PENDING", "RUNNING", "COMPLETE") or not (ticket or reply.get("id")):
            raise InputError(f"The MSA server {url} did not run the search: {str(reply)[:200]}")
        else:
            ticket = ticket or quote(str(reply["id"]), safe="", errors="replace")
            client.retries = _RETRIES_ONCE_QUEUED
            if status == "COMPLETE":
                return ticket
        time.sleep(POLL_SECONDS)
    raise InputError(f"The MSA server {url} did not finish in {PATIENCE_SECONDS // 3600} hours.")


def _submit(client: Client, url: str, job: str, form: dict[str, str]) -> dict[str, Any]:
    try:
        return client.json(f"{url}/ticket/{job}", form, _check_availability)
    except RefusedError as error:
        raise QueryError(f"The MSA server refused the search: {error}") from error
    except NotFoundError as error:
        remedy = "give --skip_pairing" if job == "pair" else "check --msa_server_url"
        raise InputError(f"{error}. This server takes no such jobs; {remedy}.") from error


def _poll(client: Client, url: str, ticket: str) -> dict[str, Any]:
    try:
        return client.json(f"{url}/ticket/{ticket}", check=_check_availability)
    except NotFoundError:
        return {"status": "UNKNOWN"}


def _check_availability(reply: dict[str, Any]) -> None:
    if reply.get("status") == "RATELIMIT":
        raise RateLimitError("status RATELIMIT", POLL_SECONDS)
    if reply.get("status") == "MAINTENANCE":
        raise InputError("The MSA server is down: status MAINTENANCE. Run the same command later.")


def _read_result(archive: Path, queries: dict[str, str], limit: int) -> dict[str, list[Row]]:
    """The hits of each sequence that the archive's a3m files answer for."""
    hits: dict[str, list[Row]] = {}
    path = archive.with_name("hits.a3m")
    for member, source in tar_members(archive):
        if source and member.name.endswith(".a3m"):
            if member.size > _MAX_ALIGNMENT_BYTES:
                raise InputError(f"it is over the limit of {_MAX_ALIGNMENT_BYTES:,} bytes")
            with open(path, "wb") as target:
                shutil.copyfileobj(source, target)
            _collect(path, queries, limit, hits)
    return hits


def _collect(path: Path, queries: dict[str, str], limit: int, hits: dict[str, list[Row]]) -> None:
    """Split an a3m file in which each query is followed by its hits."""
    query, room = "", 0
    for row in read_a3m(path):
        if queries.get(row.name) == row.aligned:
            query, room = row.aligned, limit
            hits.setdefault(query, [])
        elif room:
            # Once written, a broken row would be kept by every later run.
            columns = _INSERTIONS.sub("", row.aligned)
            if len(columns) != len(query) or not _COLUMNS.fullmatch(columns):
                raise InputError(f"the row {row.name[:40]!r} does not fit its query")
            hits[query].append(row)
            room -= 1
