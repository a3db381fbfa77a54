"""How a file was saved changes nothing, and damage gives a result or an error that names it.

OPENFOLD_FUZZ_INPUTS is the number of damaged inputs for each parser.
"""

import json
import os
import random

import pytest

from openfold.data.catalog.cache_json import read_cache_json
from openfold.data.catalog.clusters import Clusters
from openfold.data.catalog.layouts import PackedFiles
from openfold.data.readers import blob
from openfold.data.readers.alignment_files import classify
from openfold.data.readers.fasta import read_fasta, read_sequence_table
from openfold.data.readers.hit_tables import read_m8
from openfold.data.readers.hits import read_hhr, read_hmmsearch
from openfold.data.readers.lists import read_clusters, read_names, read_obsolete
from openfold.data.readers.msa import read_msas
from openfold.data.readers.structure import read_structure
from openfold.data.records import decode_tokens
from openfold.errors import InputError
from tests.data.readers import respelling
from tests.data.sample_files import SAVED_FORMS, SEQUENCE, a3m, hhr, mmcif, pdb, write

INPUTS = int(os.environ.get("OPENFOLD_FUZZ_INPUTS", 200))
SCRAPS = [bytes([code]) for code in b"\0\n\r\t >#-.,:;*_'\"aA019/\xff"]
SCRAPS += [b"9" * 12, b"9" * 5000, b"-1", b"nan", b"1e99", "²é\u2028".encode(), b" " * 300]

PIECES = [chain[-3:] for chain in respelling.pieces(random.Random(0))[:2]]
HEADER = "HEADER    PROTEIN                                 02-JAN-87   1ABC\n"
HEADER += "REMARK   2 RESOLUTION.    1.80 ANGSTROMS.\nSEQRES   1 A    5  MET GLN ILE PHE VAL\n"
M8 = "101\t1abc_A\t0.8\t20\t4\t1\t1\t20\t1\t21\t2E-7\t38\t9M1D11M\n"
M8 += "q 1abd 80 3 0 1 1 2 1 3 1 9 M-K MAK\n"
RECORD = {"seq": "MKV", "resolution": 2.0, "release_date": "2000-01-01", "cluster_size": 3}


def sequences(path):
    chains = read_structure(path).chains
    return {key: (chain.sequence, chain.positions.tobytes()) for key, chain in chains.items()}


def merged_msa(path):
    return read_msas(classify([blob.Blob.of(path)]), SEQUENCE, 10, 10).msa.tokens.tolist()


def clusters(path):
    return Clusters(path).by_entity, read_clusters(path)


def packed(path):
    write(path.with_name("x.db"), "")
    return PackedFiles(path, path.parent).files("a")


READERS = {
    "x.cif": (mmcif({"A": SEQUENCE[:5]}), sequences),
    "x.pdb": (HEADER + pdb({"A": SEQUENCE[:5]}), sequences),
    "charmm.pdb": (respelling.pdb_text(PIECES, "segments"), sequences),
    "x.gro": (respelling.gro_text(PIECES), sequences),
    "x.bcif": (respelling.binary_cif(mmcif({"A": SEQUENCE[:5]})), sequences),
    "x.hhr": (hhr(SEQUENCE, ("1abc_A", 2, "IFVK--TLTG", 4, "IF-KAATLSG", 9.5)), read_hhr),
    "hmm_output.sto": (
        "# STOCKHOLM 1.0\n1abc_A/3-8 MQa.I-VK\n1abd_B/1-7 MQ..IFVK\n#=GC RF xx..xxxx\n//\n",
        read_hmmsearch,
    ),
    "x.m8": (M8, read_m8),
    "x.a3m": ("#20,20\t1,1\n" + a3m(SEQUENCE, "aa" + SEQUENCE[::-1]), merged_msa),
    "consensus.a3m": (f">consensus\n{SEQUENCE}\n" + a3m(SEQUENCE[::-1], SEQUENCE), merged_msa),
    "x.sto": (f"# STOCKHOLM 1.0\nq {SEQUENCE}-\nh A{SEQUENCE}\n//\n", merged_msa),
    "x.aln": (f"CLUSTAL W\n\nh A{SEQUENCE}\nq {SEQUENCE}-\n   **\n", merged_msa),
    "x.fasta": (a3m(SEQUENCE, "1 mkv la 5\ngs:mk*"), read_fasta),
    "queries.csv": ('id,sequence\na,MKV:GS\n"b, c",MKL\n', read_sequence_table),
    "names.txt": ("1abc_A\n1abd\n1abe A B\n", read_names),
    "names.csv": ("pdb,chain,length\n1abc,A,7\n1abd,,9\n", read_names),
    "clusters.txt": ("1ABC_1 AF_AFP1F1_1 2ABC_2\n3ABC_1\n", clusters),
    "x.clstr": (">Cluster 0\n0\t76aa, >1ubq_A... *\n1\t7aa, >1ubi_A... at 99%\n", clusters),
    "obsolete.dat": (
        "OBSLTE    31-JUL-94 116L     216L\nOBSLTE    31-JUL-94 117L\n",
        read_obsolete,
    ),
    "cache.json": (json.dumps({"1abc_A": RECORD}), lambda path: read_cache_json(path, {"1abc"})),
    "x.index": (json.dumps({"a": {"db": "x.db", "files": [["x.a3m", 0, 9]]}}), packed),
}
# Its lines are counted, and the first is a title even if it is empty.
FIXED_LINES = {("x.gro", "blank_lines")}


@pytest.mark.parametrize("name", [name for name in READERS if name != "x.bcif"])
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, monkeypatch, name):
    monkeypatch.setattr(blob, "_CHUNK_BYTES", 37)
    text, read = READERS[name]
    expected = read(write(tmp_path / name, text))
    assert expected
    for form, save in SAVED_FORMS.items():
        if (name, form) not in FIXED_LINES:
            assert read(write(tmp_path / name, save(text))) == expected, form


def damaged(content, rng):
    data = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        start, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        scraps = b"".join(rng.choices(SCRAPS, k=rng.randint(0, 3)))
        new = rng.choice([scraps, scraps, rng.randbytes(1), data[other : other + 60]])
        data[start : start + rng.choice([0, 1, 9, len(new), len(new), len(data)])] = new
    return bytes(data)


@pytest.mark.parametrize("name", READERS)
def test_damage_gives_a_result_or_an_error_that_names_the_file(tmp_path, name):
    content, read = READERS[name]
    content = content.encode() if isinstance(content, str) else content
    path, outcomes, faults = tmp_path / name, set(), {}
    for seed in range(INPUTS):
        path.write_bytes(damaged(content, random.Random(seed)))
        try:
            outcomes.add(repr(read(path)) if seed < 200 else bool(read(path)))
        except InputError as error:
            outcomes.add("refused")
            assert str(error).startswith(str(path)), seed
        except Exception as error:
            faults.setdefault(f"{type(error).__name__}: {str(error)[:40]}", seed)
    assert not faults
    assert len(outcomes) > 1


def test_a_gap_in_the_query_of_a_complex_is_a_difference_like_any_other(tmp_path):
    gapped = SEQUENCE[:10] + "-" + SEQUENCE[11:]
    path = write(tmp_path / "x.a3m", "#20,20\t1,1\n" + a3m(gapped, SEQUENCE[::-1]))
    read = read_msas(classify([blob.Blob.of(path)]), SEQUENCE[:20], 10, 10)
    assert decode_tokens(read.msa.tokens[0]) == SEQUENCE[:20]
    assert decode_tokens(read.msa.tokens[-1]) == SEQUENCE[::-1][:20]


def test_an_index_that_names_an_impossible_file_is_blamed(tmp_path):
    path = write(tmp_path / "x.index", json.dumps({"a": {"db": "x" * 300, "files": []}}))
    with pytest.raises(InputError, match=r"x\.index: cannot open its database"):
        packed(path)
