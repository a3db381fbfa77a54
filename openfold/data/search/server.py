"""A client for a ColabFold MSA server. Nothing calls it unless the user names a server."""

import logging
import tarfile
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from openfold.data.download.client import Client
from openfold.data.download.transfer import RemoteFile, fetch
from openfold.data.search.rows import Row, read_a3m
from openfold.errors import InputError

logger = logging.getLogger(__name__)

POLL_SECONDS = 5.0
PATIENCE_SECONDS = 6 * 3600
_MAX_ALIGNMENT_BYTES = 8 << 30
_FIRST_QUERY = 101  # The server's own clients number their queries from here.
_WAITING = ("PENDING", "RUNNING")
_SUBMIT_AGAIN = ("RATELIMIT", "UNKNOWN")


def search(url: str, sequences: Sequence[str], limit: int, scratch: Path) -> list[list[Row]]:
    """Each sequence's hits in the server's databases, at most `limit` from each."""
    url, client = url.rstrip("/"), Client()
    logger.warning("Sending %d sequence(s) to %s", len(sequences), url)
    queries = {str(_FIRST_QUERY + index): sequence for index, sequence in enumerate(sequences)}
    ticket = _run_job(client, url, "".join(f">{n}\n{s}\n" for n, s in queries.items()))
    archive = scratch / "result.tar.gz"
    fetch(client, RemoteFile((f"{url}/result/download/{ticket}",), archive))
    hits: dict[str, list[Row]] = {}
    try:
        with tarfile.open(archive) as members:
            for member in members:
                if member.isfile() and member.name.endswith(".a3m"):
                    if member.size > _MAX_ALIGNMENT_BYTES:
                        raise InputError(f"{url} sent an alignment of {member.size:,} bytes.")
                    members.makefile(member, str(scratch / "hits.a3m"))
                    _collect(scratch / "hits.a3m", queries, limit, hits)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise InputError(f"{url} sent a damaged result: {error}") from error
    if len(hits) < len(queries):
        raise InputError(f"{url} answered for {len(hits)} of {len(queries)} sequences.")
    return [hits[number] for number in queries]


def _run_job(client: Client, url: str, fasta: str) -> str:
    """Submit, wait, and return the finished job's ticket."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    ticket = None
    while time.monotonic() < deadline:
        if ticket is None:
            reply = client.json(f"{url}/ticket/msa", form={"q": fasta, "mode": "env"})
        else:
            reply = client.json(f"{url}/ticket/{ticket}")
        status = reply.get("status")
        if status in _SUBMIT_AGAIN:
            ticket = None
        elif status not in (*_WAITING, "COMPLETE") or not (ticket or reply.get("id")):
            raise InputError(f"The MSA server {url} did not run the search: status {status}.")
        else:
            ticket = ticket or quote(str(reply["id"]), safe="")
            if status == "COMPLETE":
                return ticket
        time.sleep(POLL_SECONDS)
    raise InputError(f"The MSA server {url} did not finish in {PATIENCE_SECONDS // 3600} hours.")


def _collect(path: Path, queries: dict[str, str], limit: int, hits: dict[str, list[Row]]) -> None:
    """Split an a3m file in which each query is followed by its hits."""
    rows: list[Row] = []
    room = 0
    for row in read_a3m(path):
        if queries.get(row.name) == row.aligned:
            rows, room = hits.setdefault(row.name, []), limit
        elif room:
            rows.append(row)
            room -= 1
