"""Generated structures, alignments and indexes, in the formats and sizes of the real ones."""

import json
import string
from collections.abc import Iterator
from itertools import cycle, islice, product
from pathlib import Path

import numpy as np

from openfold.data.records import ALPHABET, GAP, decode_tokens
from openfold.np import residue_constants as rc

ENTRY = "1gen"
CHAIN_IDS = "ABCD"
_LETTERS = np.frombuffer(ALPHABET.encode(), np.uint8)
_ATOM_SITE = (
    "group_PDB id type_symbol label_atom_id label_alt_id label_comp_id label_asym_id "
    "label_entity_id label_seq_id pdbx_PDB_ins_code Cartn_x Cartn_y Cartn_z occupancy "
    "B_iso_or_equiv auth_seq_id auth_asym_id pdbx_PDB_model_num"
)


def _loop(category: str, columns: str, rows: list[str]) -> list[str]:
    return ["loop_", *(f"_{category}.{column}" for column in columns.split()), *rows, "#"]


def mmcif_text(entry: str, sequence: str, chain_ids: str, released: str) -> str:
    """Copies of one chain, side by side, each a helix with its atoms scattered about the trace."""
    rng = np.random.default_rng(0)
    residues = list(enumerate((rc.restype_1to3[letter] for letter in sequence), start=1))
    sites: list[str] = []
    for (place, chain), (number, name) in product(enumerate(chain_ids), residues):
        turn = np.radians(100 * number)
        centre = [9 * place + 2.3 * np.cos(turn), 2.3 * np.sin(turn), 1.5 * number]
        for atom in rc.residue_atoms[name]:
            x, y, z = centre + (atom != "CA") * rng.normal(size=3)
            sites.append(
                f"ATOM {len(sites) + 1} {atom[0]} {atom} . {name} {chain} 1 {number} ? "
                f"{x:.3f} {y:.3f} {z:.3f} 1.00 20.00 {number} {chain} 1"
            )
    components = [f"{name} 'L-peptide linking'" for name in rc.restype_3to1]
    lines = [
        f"data_{entry}",
        f"_entry.id {entry}",
        "_exptl.method 'X-RAY DIFFRACTION'",
        "_refine.ls_d_res_high 2.0",
        f"_pdbx_audit_revision_history.revision_date {released}",
        *_loop("entity", "id type", ["1 polymer"]),
        *_loop("entity_poly", "entity_id type", ["1 'polypeptide(L)'"]),
        *_loop("entity_poly_seq", "entity_id num mon_id", [f"1 {n} {r}" for n, r in residues]),
        *_loop("chem_comp", "id type", components),
        *_loop("struct_asym", "id entity_id", [f"{chain} 1" for chain in chain_ids]),
        *_loop("atom_site", _ATOM_SITE, sites),
    ]
    return "\n".join(lines) + "\n"


def random_query(length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(20, size=length, dtype=np.uint8)


def _homologues(query: np.ndarray, count: int, seed: int, gaps: bool = True) -> np.ndarray:
    """The letters of rows with half of the residues changed, and ends missing."""
    rng = np.random.default_rng(seed)
    shape = (count, len(query))
    changed = rng.random(shape, dtype=np.float32) < 0.5
    tokens = np.where(changed, rng.integers(20, size=shape, dtype=np.uint8), query)
    if gaps:
        start, end = rng.integers(len(query) // 4, size=(2, count, 1))
        columns = np.arange(len(query))
        tokens[(columns < start) | (columns[::-1] < end)] = GAP
    return _LETTERS[tokens]


def write_a3m(path: Path, query: np.ndarray, rows: int, at_least_bytes: int = 0) -> None:
    """Each row has two insertions. The rows repeat until the file is `at_least_bytes` long."""
    records = []
    for number, letters in enumerate(_homologues(query, rows - 1, seed=1)):
        row, cut = letters.tobytes(), number % (len(query) // 2)
        parts = number, row[:cut], row[cut : 2 * cut], row[2 * cut :]
        records.append(b">UniRef90_%d generated\n%bak%bgsw%b\n" % parts)
    block = b"".join(records)
    with open(path, "wb") as stream:
        stream.write(f">query\n{decode_tokens(query)}\n".encode() + block)
        while stream.tell() < at_least_bytes:
            stream.write(block)


def write_stockholm(path: Path, query: np.ndarray, rows: int) -> None:
    """As jackhmmer writes it: interleaved, with insertion columns and a PP line for each row."""
    letters = np.concatenate([_LETTERS[query][None], _homologues(query, rows - 1, seed=2)])
    places = np.arange(2, len(query), 2)
    inserted = np.random.default_rng(2).random((rows, len(places))) < 0.03
    inserted[0] = False
    letters = np.insert(letters, places, np.where(inserted, ord("g"), ord("-")), axis=1)
    names = ["query", *(f"MGYP{number:012}/1-{len(query)}" for number in range(1, rows))]
    lines = ["# STOCKHOLM 1.0", ""]
    for start in range(0, letters.shape[1], 200):
        for name, row in zip(names, letters[:, start : start + 200], strict=True):
            lines += [f"{name:40}{row.tobytes().decode()}", f"#=GR {name:31} PP {'9' * len(row)}"]
        lines.append("")
    path.write_text("\n".join([*lines, "//", ""]))


def _entry_ids() -> Iterator[str]:
    tail = string.digits + string.ascii_lowercase
    return map("".join, product("23456789", tail, tail, tail))


def write_templates(folder: Path, hhr: Path, query: np.ndarray, count: int) -> None:
    folder.mkdir()
    length, lines = len(query), ["Query query", ""]
    hits = zip(_entry_ids(), _homologues(query, count, seed=3, gaps=False), strict=False)
    for number, (entry, letters) in enumerate(hits, start=1):
        sequence = letters.tobytes().decode()
        (folder / f"{entry}.cif").write_text(mmcif_text(entry, sequence, "A", "2000-01-01"))
        lines += [
            f"No {number}",
            f">{entry}_A",
            f"Probab=99.9 Aligned_cols={length} Sum_probs={length - number}",
            f"Q query 1 {decode_tokens(query)} {length} ({length})",
            f"T {entry}_A 1 {sequence} {length} ({length})",
        ]
    hhr.write_text("\n".join(lines) + "\n")


def write_entry(root: Path, query: np.ndarray) -> Path:
    """A set of one entry. Returns the alignment folder of its first chain, still empty."""
    folder = root / "alignments" / f"{ENTRY}_A"
    folder.mkdir(parents=True)
    (root / "mmcif").mkdir()
    text = mmcif_text(ENTRY, decode_tokens(query), CHAIN_IDS, "2020-01-01")
    (root / "mmcif" / f"{ENTRY}.cif").write_text(text)
    return folder


def write_large_set(root: Path, small: Path, query: np.ndarray, chains: int) -> None:
    """An alignment database, its index, a chain cache and a structure folder for many chains.

    Every name leads to the files of the set in `small`. The cache has a sequence of its own for
    each entry, so that the catalog is as large as the PDB's.
    """
    for folder in ("mmcif", "alignments"):
        (root / folder).mkdir(parents=True)
    files = []
    with open(root / "alignments/all_0.db", "wb") as database:
        for path in sorted((small / "alignments" / f"{ENTRY}_A").iterdir()):
            files.append([path.name, database.tell(), database.write(path.read_bytes())])
    index: dict[str, object] = {}
    cache = {}
    # The PDB has 3.4 chains to an entry.
    entries = zip(islice(_entry_ids(), 100, None), cycle([3, 4, 3, 4, 3]), strict=False)
    for letters, (entry, copies) in zip(
        _homologues(query, chains // 3 + 1, 4, False), entries, strict=False
    ):
        (root / "mmcif" / f"{entry}.cif").symlink_to(small / "mmcif" / f"{ENTRY}.cif")
        record = {
            "release_date": "2020-01-01",
            "resolution": 2.0,
            "seq": letters.tobytes().decode(),
        }
        for chain in CHAIN_IDS[: min(copies, chains - len(index))]:
            index[f"{entry}_{chain}"] = {"db": "all_0.db", "files": files}
            cache[f"{entry}_{chain}"] = record | {"cluster_size": 1 + len(index) % 50}
        if len(index) == chains:
            break
    (root / "alignments.index").write_text(json.dumps(index))
    (root / "chain_data_cache.json").write_text(json.dumps(cache))
