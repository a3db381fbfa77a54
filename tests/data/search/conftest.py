import random

import pytest

from openfold.data.search.rows import Row, read_a3m, write_a3m
from openfold.resources import EXAMPLE_DIR
from tests.data.download.conftest import server, waits  # noqa: F401


@pytest.fixture(scope="session")
def globins():
    """Real sequences by name, out of the example's alignments."""
    sequences = {}
    for path in sorted(EXAMPLE_DIR.glob("alignments/*/globin_hits.a3m")):
        for row in list(read_a3m(path))[1:30]:
            sequences.setdefault(row.name.split("/")[0], row.aligned.replace("-", "").upper())
    return sequences


@pytest.fixture(scope="session")
def database(globins, tmp_path_factory):
    """The globins among shuffled decoys."""
    generator = random.Random(0)
    rows = [Row(name, sequence) for name, sequence in globins.items()]
    rows += [
        Row(f"decoy{index}", "".join(generator.sample(row.aligned, len(row.aligned))))
        for index, row in enumerate(rows)
    ]
    generator.shuffle(rows)
    path = tmp_path_factory.mktemp("databases") / "globins.fasta"
    write_a3m(path, rows)
    return path


@pytest.fixture(scope="session")
def haemoglobin():
    return [(row.name, row.aligned) for row in read_a3m(EXAMPLE_DIR / "fasta_multimer/2hhb.fasta")]
