import gzip
from datetime import date

import numpy as np
import pytest

from openfold.data import mmcif_parsing
from openfold.data.readers import structure as structure_reader
from openfold.data.readers.structure import read_structure
from openfold.errors import InputError
from openfold.np.residue_constants import atom_order, restype_1to3
from tests.data.sample_files import OTHER, SEQUENCE, mmcif, origin, pdb, write


def read(folder, text):
    return read_structure(write(folder / "model", text))


def atom(name, residue, x, number=1, altloc=" ", occupancy=1.0, record="ATOM"):
    return (
        f"{record:<6}    1  {name:<3}{altloc}{residue:>3} A{number:4}    "
        f"{x:8.3f}{0:8.3f}{0:8.3f}{occupancy:6.2f}{10:6.2f}\n"
    )


def test_author_and_label_ids_are_both_kept(tmp_path):
    chains = read(tmp_path, mmcif({"L": SEQUENCE, "H": OTHER})).chains
    assert [(c.chain_id, c.label_id, c.entity_id) for c in chains.values()] == [
        ("L", "A", "1"),
        ("H", "B", "2"),
    ]
    assert origin(chains["H"].positions) == [[1, i] for i in range(len(OTHER))]
    assert chains["H"].residue_numbers.tolist() == list(range(11, 11 + len(OTHER)))


def test_coordinates_alone_are_enough(tmp_path):
    structure = read(tmp_path, mmcif({"A": SEQUENCE}, header=False))
    assert structure.chains["A"].sequence == SEQUENCE
    assert (structure.resolution, structure.release_date) == (0, None)


def test_renumbered_residues_are_aligned_to_the_declared_sequence(tmp_path):
    declared = mmcif({"A": "GSHHH" + SEQUENCE}).partition("loop_\n_atom_site")[0]
    atoms = "".join(mmcif({"A": SEQUENCE}).partition("loop_\n_atom_site")[1:])
    chain = read(tmp_path, declared + atoms).chains["A"]
    assert not chain.mask[:5].any()
    assert origin(chain.positions[5:]) == [[0, i] for i in range(40)]


def test_pdb_header_and_missing_residues(tmp_path):
    names = " ".join(restype_1to3[letter] for letter in SEQUENCE[:12])
    header = (
        "REVDAT   2   24-FEB-09 1ABC    1       VERSN\nREVDAT   1   16-APR-87 1ABC    0\n"
        f"REMARK   2 RESOLUTION.    1.80 ANGSTROMS.\nSEQRES   1 A   12  {names}\n"
    )
    lines = pdb({"A": SEQUENCE[:12]}).splitlines(keepends=True)
    structure = read(tmp_path, header + "".join(lines[6:15]) + "TER\n" + "".join(lines[21:]))
    assert (structure.resolution, structure.release_date) == (1.8, date(1987, 4, 16))
    assert structure.chains["A"].sequence == SEQUENCE[:12]
    assert np.flatnonzero(structure.chains["A"].mask[:, 1]).tolist() == [2, 3, 4, 7, 8, 9, 10, 11]


def test_atom_rules(tmp_path):
    text = pdb({"A": "GG"})
    text += atom("CA", "SER", 1, 3, "A", 0.3) + atom("CA", "SER", 2, 3, "B", 0.7)
    text += atom("CA", "MSE", 3, 4, record="HETATM") + atom("SE", "MSE", 4, 4, record="HETATM")
    text += "".join(atom(n, "ARG", x, 5) for n, x in (("CA", 4), ("CD", 5), ("NH1", 8), ("NH2", 7)))
    text += atom("CA", "HIE", 9, 6) + atom("CA", "ILE", 9, 7) + atom("CD", "ILE", 10, 7)
    text += atom("O", "HOH", 11, 8, record="HETATM")
    chain = read(tmp_path, text).chains["A"]
    x = {name: chain.positions[:, slot, 0] for name, slot in atom_order.items()}
    assert chain.sequence == "GGSMRHI"
    assert (x["CA"][2], x["SD"][3], x["NH1"][4], x["NH2"][4], x["CD1"][6]) == (2, 4, 7, 8, 10)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no atoms"),
        ("<html>404</html>", "holds no atoms"),
        (mmcif({"A": SEQUENCE})[:-9], r"line \d+: not a valid structure"),
        (gzip.compress(mmcif({"A": SEQUENCE}).encode())[:-40], "cut short"),
        ("[ID]\n1abc\n[PRIMARY]\nMQ\n", "ProteinNet .* only the backbone"),
    ],
    ids=["empty", "html", "cut", "cut_gzip", "proteinnet"],
)
def test_errors_name_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"model.*{message}"):
        read(tmp_path, content)


def test_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(structure_reader, "MAX_STRUCTURE_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit of 1,000 bytes"):
        read(tmp_path, mmcif({"A": SEQUENCE}))


def test_upstream_interface():
    entry = mmcif_parsing.parse(file_id="1abc", mmcif_string=mmcif({"L": SEQUENCE})).mmcif_object
    assert entry.chain_to_seqres == {"L": SEQUENCE}
    assert (entry.header["resolution"], entry.header["release_date"]) == (2.0, "2000-01-01")
    failed = mmcif_parsing.parse(file_id="1abc", mmcif_string="data_x\n")
    assert failed.mmcif_object is None
    assert "no atoms" in str(failed.errors["1abc", ""])
    with pytest.raises(InputError):
        mmcif_parsing.parse(file_id="1abc", mmcif_string="data_x\n", catch_all_errors=False)
