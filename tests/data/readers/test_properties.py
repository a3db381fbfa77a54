"""Seeded random files: what is written is read back, and damage gives only clear errors."""

import random
import textwrap

import numpy as np
import pytest

from openfold.data.readers import blob
from openfold.data.readers.a3m import read_a3m
from openfold.data.readers.alignment_files import classify
from openfold.data.readers.fasta import read_fasta
from openfold.data.readers.hits import read_hhr, read_hmmsearch
from openfold.data.readers.lists import read_names, read_obsolete
from openfold.data.readers.msa import read_msas
from openfold.data.readers.rows import without_query_gaps
from openfold.data.readers.stockholm import read_stockholm
from openfold.data.readers.structure import read_structure
from openfold.errors import InputError
from tests.data.sample_files import SAVED_FORMS, SEQUENCE, a3m, hhr, mmcif, pdb, write

LETTERS = "ACDEFGHIKLMNPQRSTVWYXBZ"
SEEDS = range(12)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """Put chunk borders everywhere, also inside line ends and UTF-16 characters."""
    monkeypatch.setattr(blob, "_CHUNK_BYTES", 37)


def random_alignment(rng):
    """Rows, and the residues inserted before each column and after the last."""
    width = rng.randint(1, 30)
    rows = ["".join(rng.choices(LETTERS, k=width))]
    rows += ["".join(rng.choices(LETTERS + "-" * 9, k=width)) for _ in range(rng.randint(0, 20))]
    inserts = [
        [rng.choice([0, 0, 0, 1, 4]) * (i > 0) for _ in range(width + 1)] for i in range(len(rows))
    ]
    return rows, inserts


def as_a3m(rows, inserts, rng):
    lines = ["# a comment"] * rng.randint(0, 1)
    for number, (row, counts) in enumerate(zip(rows, inserts, strict=True)):
        text = "".join("k" * n + letter for n, letter in zip(counts, [*row, ""], strict=True))
        step = rng.randint(1, 80)
        lines += [f">s{number} a > b", *(text[i : i + step] for i in range(0, len(text), step))]
    return "\n".join(lines) + "\n"


def padded(rows, inserts, gap):
    widest = np.max(inserts, axis=0)
    return [
        "".join(
            ("k" * n).ljust(w, gap) + x for n, w, x in zip(counts, widest, [*row, ""], strict=True)
        )
        for row, counts in zip(rows, inserts, strict=True)
    ]


def as_stockholm(rows, inserts, rng):
    texts, step = padded(rows, inserts, rng.choice(".-")), rng.randint(3, 120)
    lines = ["# STOCKHOLM 1.0", "#=GS s1 DE a protein"]
    for start in range(0, len(texts[0]), step):
        for number, text in enumerate(texts):
            lines += [f"s{number}   {text[start : start + step]}", f"#=GR s{number} PP ***"]
        lines += [""] * rng.randint(0, 1)
    return "\n".join([*lines, "//"]) + "\n"


def as_aligned_fasta(rows, inserts, rng):
    return a3m(*(text.upper() for text in padded(rows, inserts, "-")))


@pytest.mark.parametrize("form", SAVED_FORMS)
@pytest.mark.parametrize(
    ("render", "read"),
    [
        (as_a3m, lambda path, limit: next(read_a3m(path, limit)).rows),
        (
            as_aligned_fasta,
            lambda path, limit: without_query_gaps(next(read_a3m(path, limit)).rows),
        ),
        (as_stockholm, read_stockholm),
    ],
    ids=["a3m", "aligned_fasta", "stockholm"],
)
def test_alignments_are_read_back(tmp_path, render, read, form):
    for seed in SEEDS:
        rng = random.Random(f"{form} {seed}")
        rows, inserts = random_alignment(rng)
        limit = rng.choice([None, 1, 3, len(rows)])
        found = read(write(tmp_path / "file", SAVED_FORMS[form](render(rows, inserts, rng))), limit)
        assert [row.tobytes().decode() for row in found.letters] == rows[:limit], seed
        assert found.deletions().tolist() == [counts[:-1] for counts in inserts[:limit]], seed


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_fasta_is_read_back(tmp_path, form):
    for seed in SEEDS:
        rng = random.Random(seed)
        records = [
            (f"sp|P{i}| α chain", "".join(rng.choices(LETTERS, k=rng.randint(1, 90))))
            for i in range(rng.randint(1, 4))
        ]
        text = "".join(
            f">{header}\n{textwrap.fill(rng.choice([s, s.lower(), s + '*']), rng.randint(5, 70))}\n"
            for header, s in records
        )
        assert read_fasta(write(tmp_path / "file", SAVED_FORMS[form](text))) == records


HHR = hhr(SEQUENCE, ("1abc_A", 2, "IFVK--TLTG", 4, "IF-KAATLSG", 9.5))
HMMSEARCH = "# STOCKHOLM 1.0\n1abc_A/3-8 MQa.I-VK\n1abd_B/1-7 MQ..IFVK\n#=GC RF xx..xxxx\n//\n"
OBSOLETE = " LIST OF OBSOLETE\nOBSLTE    31-JUL-94 116L     216L\nOBSLTE    31-JUL-94 117L\n"


def sequences(path):
    return {
        key: (c.sequence, c.positions.tobytes()) for key, c in read_structure(path).chains.items()
    }


def merged_msa(path):
    return read_msas(classify([blob.Blob.of(path)]), SEQUENCE, 10, 10).msa.tokens.tolist()


READERS = {
    "mmcif": (mmcif({"A": SEQUENCE[:5]}), sequences),
    "pdb": (pdb({"A": SEQUENCE[:5]}), sequences),
    "hhr": (HHR, read_hhr),
    "hmmsearch": (HMMSEARCH, read_hmmsearch),
    "a3m": ("#20,20\t1,1\n" + a3m(SEQUENCE, "aa" + SEQUENCE[::-1]), merged_msa),
    "stockholm": (f"# STOCKHOLM 1.0\nq {SEQUENCE}-\nh A{SEQUENCE}\n//\n", merged_msa),
    "fasta": (a3m(SEQUENCE, SEQUENCE), read_fasta),
    "names": ("1abc_A\n1abd\n", read_names),
    "obsolete": (OBSOLETE, read_obsolete),
}


@pytest.mark.parametrize("kind", READERS)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, kind):
    text, read = READERS[kind]
    expected = read(write(tmp_path / "file", text))
    assert expected
    for form, save in SAVED_FORMS.items():
        assert read(write(tmp_path / "file", save(text))) == expected, form


@pytest.mark.parametrize("kind", READERS)
def test_damage_gives_a_result_or_an_error_that_names_the_file(tmp_path, kind):
    text, read = READERS[kind]
    messages = []
    for seed in range(150):
        rng, data = random.Random(seed), bytearray(text.encode())
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(data) + 1)
            noise = bytes(rng.choices(b"\0\n >#-.aA9/\xff", k=rng.randint(0, 3)))
            data[start : start + rng.choice([0, 1, 9, len(data)])] = noise
        try:
            read(write(tmp_path / "damaged", bytes(data)))
        except InputError as error:
            messages.append(str(error))
    assert messages
    assert all(message.startswith(str(tmp_path / "damaged")) for message in messages)
