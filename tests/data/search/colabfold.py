"""A stand-in for a ColabFold server, which answers whatever it is asked."""

import gzip
import json
import re
from functools import partial

from tests.data.download.public_data import tar

SPECIES = "ADE"


class ColabFold:
    """A hit is its query with another first letter; a pair's hits have one species' letter last.

    The jobs that hold one of `failing` end in ERROR. The sequences in `absent` lack the last
    species. `jobs` lists the kind and the sequences of each job that was taken.
    """

    def __init__(self, server):
        self.server, self.url = server, server.url
        self.jobs, self.failing, self.absent = [], set(), set()
        for kind in ("msa", "pair"):
            server.routes[f"/ticket/{kind}"] = partial(self._submit, kind)

    def _submit(self, kind, form):
        queries = dict(re.findall(r">(\d+)\n(.*)\n", form["q"][0]))
        modes = ("env", "all") if kind == "msa" else ("pairgreedy", "paircomplete")
        if form["mode"][0] not in modes or re.search("[UOBZJ]", "".join(queries.values())):
            return 400, b"invalid job"
        self.jobs.append((kind, list(queries.values())))
        ticket = f"job{len(self.jobs)}"
        statuses = ["ERROR" if self.failing & set(queries.values()) else "COMPLETE", "RUNNING"]
        self.server.routes[f"/ticket/{ticket}"] = lambda _: _status(ticket, statuses.pop())
        name, hits = ("uniref.a3m", self._hits) if kind == "msa" else ("pair.a3m", self._pairs)
        text = "".join(f">{n}\n{query}\n{hits(query)}\0" for n, query in queries.items())
        # The server's tar files end with two empty blocks, and are not padded further.
        content = tar({name: text.encode()}, "w")[: 512 * (3 + -(-len(text) // 512))]
        self.server.files[f"/result/download/{ticket}"] = gzip.compress(content)
        return _status(ticket, "PENDING")

    def _hits(self, query):
        return f">UniRef100_hit\t99\t0.9\nW{query[1:]}\n"

    def _pairs(self, query):
        rows = [f">UniRef100_{letter}\t99\t0.9\n{query[:-1]}k{letter}\n" for letter in SPECIES]
        if query in self.absent:
            rows[-1] = f">DUMMY\n{'-' * len(query)}\n"
        return "".join(rows)


def _status(ticket, status):
    return json.dumps({"id": ticket, "status": status}).encode()
