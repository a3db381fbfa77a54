import gzip
import tracemalloc

import pytest

from openfold.data import parsers
from openfold.data.readers import blob, stockholm
from openfold.data.readers.alignment_files import classify
from openfold.data.readers.blob import Blob
from openfold.data.readers.msa import read_msas
from openfold.data.records import decode_tokens
from openfold.errors import InputError
from tests.data.sample_files import OTHER, SEQUENCE, a3m, mutants, write


def read(folder, files, sequence=SEQUENCE, max_rows=100, max_pairing_rows=0):
    blobs = [Blob.of(write(folder / name, content)) for name, content in files.items()]
    return read_msas(classify(blobs), sequence, max_rows, max_pairing_rows)


def rows_of(msa):
    return [decode_tokens(row) for row in msa.tokens]


def sto(rows):
    return "# STOCKHOLM 1.0\n" + "".join(f"{name} {row}\n" for name, row in rows.items()) + "//\n"


def test_content_decides_the_format(tmp_path):
    first, second, third = mutants(SEQUENCE, 3)
    files = {
        "a.sto": a3m(SEQUENCE, first),
        "b.A3M": sto({"q": SEQUENCE, "h": second}),
        "c.a3m": a3m(SEQUENCE, third) + "\0",
        "d.a3m": "",
    }
    found = read(tmp_path, files)
    assert rows_of(found.msa) == [SEQUENCE, first, second, third]
    assert found.notes == ("d.a3m is empty",)


def test_uniref_comes_first_and_duplicates_go(tmp_path):
    first, second = mutants(SEQUENCE, 2)
    files = {"bfd.a3m": a3m(SEQUENCE, second, first), "uniref90.a3m": a3m(SEQUENCE, "aa" + first)}
    msa = read(tmp_path, files).msa
    assert rows_of(msa) == [SEQUENCE, first, second]
    assert msa.deletions[:, 0].tolist() == [0, 2, 0]


def test_rare_letters_and_long_deletions(tmp_path):
    text = a3m("MKVLA", "BZ" + "a" * 300 + "UOJ")
    msa = read(tmp_path, {"a.a3m": text}, "MKVLA").msa
    assert (rows_of(msa)[1], msa.deletions[1].tolist()) == ("DECXX", [0, 0, 255, 0, 0])
    parsed = parsers.parse_a3m(text)
    assert (parsed.sequences[1], parsed.deletion_matrix[1]) == ("BZUOJ", [0, 0, 300, 0, 0])


def test_files_share_the_rows_fairly(tmp_path):
    groups = [mutants(SEQUENCE, count, seed) for seed, count in enumerate((200, 2, 200))]
    files = {f"{i}.a3m": a3m(SEQUENCE, *group) for i, group in enumerate(groups)}
    msa = read(tmp_path, files, max_rows=23).msa
    assert rows_of(msa) == [SEQUENCE, *groups[0][:10], *groups[1], *groups[2][:10]]


def test_a3m_is_not_read_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(blob, "_CHUNK_BYTES", 4096)
    packed = gzip.compress(a3m(SEQUENCE, *mutants(SEQUENCE, 20_000)).encode(), 1)
    files = {"a.a3m.gz": packed[: len(packed) // 2]}
    assert len(read(tmp_path, files, max_rows=10).msa) == 10
    with pytest.raises(InputError, match="cut short"):
        read(tmp_path, files, max_rows=20_000)


def test_interleaved_stockholm_streams_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(blob, "_CHUNK_BYTES", 1 << 16)
    block = f"query {SEQUENCE}{'-' * 160}\n" + "".join(
        f"h{i} {SEQUENCE * 5}\n" for i in range(10_000)
    )
    path = write(tmp_path / "a.sto", "# STOCKHOLM 1.0\n" + f"{block}\n" * 5 + "//\n")
    tracemalloc.start()
    try:
        rows = stockholm.read_stockholm(path, max_rows=10)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(rows), rows.query) == (10, SEQUENCE * 5)
    assert rows.deletions()[9, ::40].tolist() == [0, 160, 160, 160, 160]
    assert peak < path.stat().st_size / 10


def test_a_batch_file_gives_the_chains_own_alignments(tmp_path):
    mutant, rows = "A" + SEQUENCE[1:], mutants(SEQUENCE, 3)
    blocks = [a3m(OTHER, *mutants(OTHER, 50)), a3m(mutant, rows[0])]
    blocks += [a3m(SEQUENCE, rows[1]), a3m(SEQUENCE, rows[2])]
    found = read(tmp_path, {"a.a3m": "\0".join(blocks) + "\0"}, max_rows=5)
    assert (rows_of(found.msa), found.notes) == ([SEQUENCE, *rows[1:]], ())


@pytest.mark.parametrize(
    ("query", "row", "expected"),
    [
        ("A" + SEQUENCE[1:], "W" * 40, "W" * 40),
        ("G" + SEQUENCE, "C" + "W" * 40, "W" * 40),
        (SEQUENCE[1:], "W" * 39, "-" + "W" * 39),
        (SEQUENCE[:20] + SEQUENCE[21:], "W" * 39, "W" * 20 + "-" + "W" * 19),
    ],
    ids=["substituted", "longer", "shorter", "deleted"],
)
def test_a_query_one_residue_off_is_fitted_and_reported(tmp_path, query, row, expected):
    found = read(tmp_path, {"a.a3m": a3m(query, row)})
    assert rows_of(found.msa) == [SEQUENCE, expected]
    assert found.notes == ("a.a3m: its query differs from the chain at 1 position(s)",)


def test_species_codes(tmp_path):
    names = [
        "sp|P69905|HBA_HUMAN/1-40",
        "tr|A0A0K0ME10|A0A0K0ME10_9STAP",
        "UniRef90_X",
        "tr|Q00001|Q_HUMAN",
    ]
    files = {
        "a.a3m": a3m(SEQUENCE),
        "uniprot_hits.sto": sto(
            {"q": SEQUENCE, **dict(zip(names, mutants(SEQUENCE, 4), strict=True))}
        ),
    }
    found = read(tmp_path, files, max_pairing_rows=10)
    query, human, staph, unknown, human_again = found.pairing.species.tolist()
    assert query == unknown == 0 < staph < human == human_again
    assert len(found.msa) == 1
    same = {"uniprot_hits.sto": sto(dict.fromkeys(["q", *names], SEQUENCE))}
    assert len(read(tmp_path, same, max_pairing_rows=10).pairing) == 5
    assert read(tmp_path, files).pairing is None
    assert len(read(tmp_path, files, max_pairing_rows=3).pairing) == 3


def test_colabfold_complex_is_split_by_chain(tmp_path):
    left, right = mutants(SEQUENCE, 40), mutants(OTHER, 3)
    rows = [SEQUENCE + OTHER, left[0] + right[0], left[0] + right[1]]
    rows += [row + "-" * 34 for row in left[1:]] + ["-" * 40 + right[2]]
    files = {"a.a3m": "#40,34\t1,2\n" + a3m(*rows)}
    first, second = (read(tmp_path, files, chain, 5, 10) for chain in (SEQUENCE, OTHER))
    assert rows_of(first.msa) == [SEQUENCE, *left[:4]]
    assert rows_of(second.msa) == [OTHER, *right]
    assert rows_of(first.pairing) == [SEQUENCE, left[0], left[0]]
    assert rows_of(second.pairing) == [OTHER, *right[:2]]
    assert first.pairing.species.tolist() == second.pairing.species.tolist()
    assert len(set(first.pairing.species.tolist())) == 3


def test_pair_files_keep_their_row_numbers(tmp_path):
    rows = mutants(SEQUENCE, 2)
    whole = read(tmp_path, {"pair.a3m": a3m(SEQUENCE, *rows)}, max_pairing_rows=9).pairing
    holed = read(
        tmp_path, {"pair.a3m": a3m(SEQUENCE, "-" * 40, rows[1])}, max_pairing_rows=9
    ).pairing
    assert holed.species.tolist() == whole.species[[0, 2]].tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (a3m(SEQUENCE, SEQUENCE[1:]), r"line 3: 'row1' has 39 aligned columns, the query 40"),
        (a3m(SEQUENCE, SEQUENCE[1:], SEQUENCE + "A"), r"line 3: 'row1' has 39"),
        (a3m(SEQUENCE, "0" + SEQUENCE[1:]), r"line 4: illegal character '0'"),
        (a3m(OTHER) + "\0" + a3m(SEQUENCE, ""), r"line 5: 'row1' has 0"),
        ("<html>Not found</html>", r"line 1: expected a '>' header"),
        ("#40,3\t1,1\n" + a3m(SEQUENCE), r"line 1: the header gives 43 columns"),
        (sto({"q": SEQUENCE, "h": "AC"}), r"line 3: 'h' has 2 columns"),
        (sto({"q": SEQUENCE, "h": "?" * 40}), r"line 3: illegal character '\?'"),
        ("# STOCKHOLM 1.0\nq AC\nh AC\n\nq AC\n", r"line 5: this block lacks 'h'"),
        (a3m(OTHER), r"its query \(GSHW.* is not the chain's sequence \(MQIF"),
        (b"PK\x03\x04....", "zip archive"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_errors_give_file_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"a\.a3m.*{message}"):
        read(tmp_path, {"a.a3m": content})


@pytest.mark.parametrize(
    ("filler", "message"),
    [(b"A", "a line is over the limit"), (b"A" * 999 + b"\n", "400 times its size")],
    ids=["line", "ratio"],
)
def test_decompression_bombs_are_refused(tmp_path, filler, message):
    member = gzip.compress(filler * (4_000_000 // len(filler)), 9)
    with pytest.raises(InputError, match=message):
        read(tmp_path, {"a.a3m.gz": gzip.compress(b">q\n") + member * 2000})
