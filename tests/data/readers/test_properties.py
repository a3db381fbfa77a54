"""Seeded random files: however it is spelled, what is written is read back."""

import random
import textwrap

import numpy as np
import pytest

from openfold.data.readers import blob
from openfold.data.readers.a3m import read_a3m
from openfold.data.readers.alignment_files import classify
from openfold.data.readers.fasta import read_fasta
from openfold.data.readers.msa import read_msas
from openfold.data.readers.rows import without_query_gaps
from openfold.data.readers.stockholm import read_stockholm
from openfold.data.targets import read_targets
from tests.data.sample_files import SAVED_FORMS, a3m, write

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


def as_clustal(texts, rng):
    lines, step = ["CLUSTAL O(1.2.4) multiple sequence alignment", ""], rng.randint(10, 60)
    for start in range(0, len(texts[0]), step):
        lines += [f"s{n}   {text[start : start + step]}\t{start}" for n, text in enumerate(texts)]
        lines += ["     *: .", ""]
    return "\n".join(lines)


def respelled_alignment(rows, inserts, rng):
    """A file's name and text."""
    order = rng.sample(range(len(rows)), len(rows))
    shuffled = [padded(rows, inserts, "-")[row].upper() for row in order]
    body = as_a3m(rows, inserts, rng)
    return rng.choice(
        [
            ("x.a3m", f">x_consensus\n{'W' * len(rows[0])}\n{body}"),
            ("x.a3m", f">ss_pred\n{'C' * len(rows[0])}\n>Consensus\n{rows[0]}\n{body}"),
            ("x.a3m", f"#{len(rows[0])}\t1\n{body}"),
            ("x.sth", as_stockholm(rows, inserts, rng)),
            ("x.afa", a3m(*shuffled)),
            ("x.fasta", a3m(*shuffled).lower()),
            ("x.aln", as_clustal(shuffled, rng)),
            ("x.aln", "\n".join(shuffled) + "\n"),
            ("x.csv", "key,sequence\n" + "".join(f"-1,{row}\n" for row in shuffled)),
        ]
    )


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_respelled_alignment_gives_the_clean_msa(tmp_path, form):
    def rows_in(name, content, query):
        files = classify([blob.Blob.of(write(tmp_path / name, content))])
        msa = read_msas(files, query, 100, 0).msa
        return sorted(zip(msa.tokens.tolist(), msa.deletions.tolist(), strict=True))

    for seed in range(40):
        rng = random.Random(f"{form} {seed}")
        rows, inserts = random_alignment(rng)
        if len(rows[0]) < 12:  # Short rows can be equal, and then their order decides.
            continue
        clean = rows_in("clean.a3m", as_a3m(rows, inserts, rng), rows[0])
        name, text = respelled_alignment(rows, inserts, rng)
        assert rows_in(name, SAVED_FORMS[form](text), rows[0]) == clean, (seed, name)


def respelled_sequence(chains, rng):
    text = rng.choice(":/").join(chain + rng.choice(["", "*"]) for chain in chains)
    text = rng.choice([text, text.lower()])
    if rng.random() < 0.5:
        return textwrap.fill(text, rng.randint(5, 70), break_on_hyphens=False)
    lines = enumerate(textwrap.wrap(text, 60))
    return "\n".join(f"{60 * n + 1:9} {' '.join(textwrap.wrap(line, 10))}" for n, line in lines)


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_respelled_targets_are_the_clean_ones(tmp_path, form):
    for seed in SEEDS:
        rng = random.Random(f"{form} {seed}")
        records = {
            f"t{i}": [
                "".join(rng.choices(LETTERS, k=rng.randint(9, 150))) for _ in range(i % 3 + 1)
            ]
            for i in range(rng.randint(1, 5))
        }
        order, mark = rng.sample(list(records), len(records)), rng.choice(",;\t")
        texts = {
            "x.fa": "".join(f">{n} a note\n{respelled_sequence(records[n], rng)}\n" for n in order),
            "x.csv": f"Sequence{mark}note{mark}ID\n"
            + "".join(f'{":".join(records[n])}{mark}"a{mark} b"{mark}{n}\n' for n in order),
        }
        for name, text in texts.items():
            targets, failures = read_targets(write(tmp_path / name, SAVED_FORMS[form](text)), False)
            assert ({t.name: list(t.sequences) for t in targets}, failures) == (records, {}), seed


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
