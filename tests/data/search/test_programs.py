"""The real HH-suite and MMseqs2, on small databases."""

import re
import subprocess

import pytest

from openfold.data.readers.hits import read_hhr
from openfold.data.search.hhsuite import write_database
from openfold.data.search.pipeline import SearchOptions, align_chains
from openfold.data.search.rows import Row, read_a3m
from openfold.errors import InputError
from tests.support import require_program


def assert_aligns_real_sequences(path, query, sequences, at_least):
    first, *hits = read_a3m(path)
    assert first.aligned == query
    assert len(hits) >= at_least
    for row in hits:
        columns = re.sub("[a-z]", "", row.aligned)
        assert row.aligned.replace("-", "").upper() in sequences[row.name.split("/")[0]]
        assert sum(a == b for a, b in zip(columns, query, strict=True)) > 15


@pytest.mark.slow
def test_hhblits_finds_homologues_and_hhsearch_templates(tmp_path, haemoglobin, globins):
    require_program("hhblits")
    (_, alpha), (_, beta) = haemoglobin
    sequences = dict(list(globins.items())[::20]) | {"2HHB_A": alpha, "2HHB_B": beta}
    entries = {str(i): [Row(*item)] for i, item in enumerate(sequences.items())}
    write_database(tmp_path / "db", entries)
    options = SearchOptions(
        uniref30_database_path=tmp_path / "db", pdb70_database_path=tmp_path / "db", cpus=1
    )
    align_chains([("beta", beta)], tmp_path, options)
    assert_aligns_real_sequences(tmp_path / "beta/bfd_uniref_hits.a3m", beta, sequences, 2)
    hits = {hit.name: hit for hit in reversed(read_hhr(tmp_path / "beta/pdb70_hits.hhr"))}
    assert hits["2HHB_B"].template == beta
    assert hits["2HHB_A"].aligned_cols > 120


@pytest.mark.slow
def test_mmseqs_searches_a_fasta_file(tmp_path, haemoglobin, globins, database):
    require_program("mmseqs")
    options = SearchOptions(mmseqs_database_path=database, cpus=1, max_hits=40)
    align_chains(haemoglobin, tmp_path, options)
    for name, sequence in haemoglobin:
        path = tmp_path / name / "mmseqs_hits.a3m"
        assert_aligns_real_sequences(path, sequence, globins, 40)
        assert len(list(read_a3m(path))) == 41


@pytest.mark.slow
def test_mmseqs_expands_the_clusters_of_a_colabfold_database(tmp_path, haemoglobin, globins):
    mmseqs = require_program("mmseqs")
    _, beta = haemoglobin[1]
    members = dict(list(globins.items())[-5:])
    (tmp_path / "members.fasta").write_text("".join(f">{n}\n{s}\n" for n, s in members.items()))
    (tmp_path / "clusters.tsv").write_text("".join(f"0\t{key}\n" for key in range(5)))
    for command in (
        "createdb members.fasta db_seq --shuffle 0",
        "tsv2db clusters.tsv clusters --output-dbtype 6",
        "createsubdb clusters db_seq db",
        "align db_seq db_seq clusters db_aln -a --threads 1",
    ):
        subprocess.run([mmseqs, *command.split()], cwd=tmp_path, check=True, capture_output=True)
    align_chains(
        [("b", beta)], tmp_path, SearchOptions(mmseqs_database_path=tmp_path / "db", cpus=1)
    )
    assert_aligns_real_sequences(tmp_path / "b/mmseqs_hits.a3m", beta, members, 5)


def test_a_program_that_fails_is_quoted_and_leaves_no_result(tmp_path, database):
    program = tmp_path / "mmseqs"
    program.write_text('#!/bin/sh\necho "no space left for $3" >&2\nexit 3\n')
    program.chmod(0o755)
    scratch = tmp_path / "my scratch"
    options = SearchOptions(
        mmseqs_database_path=database, mmseqs_binary_path=str(program), scratch_dir=scratch
    )
    with pytest.raises(InputError, match=f"status 3:\nno space left for {scratch}/"):
        align_chains([("a", "MKV")], tmp_path / "out", options)
    assert not list(scratch.iterdir())
    assert not list(tmp_path.glob("out/*/*"))
