"""Small data files, written on the spot, and the bundled example as a data source."""

import codecs
import gzip
import shutil
from dataclasses import replace

import numpy as np
import pytest

from openfold.config import model_config
from openfold.data.cache import msas, structures
from openfold.data.catalog.build import build_catalog
from openfold.data.sources import DataSource
from openfold.data.store import ChainStore
from openfold.data.templates import library
from openfold.np.residue_constants import restype_1to3
from openfold.resources import EXAMPLE_DIR
from openfold.settings.overrides import apply_overrides

SEQUENCE = "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQ"
OTHER = "GSHWRYCNDAELFKKYPHMNWQCDRAGFSEYHLC"

SAVED_FORMS = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank_lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "trailing_spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no_final_newline": lambda text: text.rstrip("\n").encode(),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def settings(multimer=False, **overrides):
    """Overrides are keys of `config.data`, with `__` for the dots."""
    config = model_config("tiny_multimer" if multimer else "tiny")
    dotted = {f"data.{key.replace('__', '.')}": value for key, value in overrides.items()}
    return apply_overrides(config, dotted) if dotted else config


def _atoms(chains):
    """Residue i of chain c has its CA at (3.8 i, 30 c, 0), so a position tells its origin."""
    for c, (chain_id, sequence) in enumerate(chains.items()):
        for i, letter in enumerate(sequence):
            for name, shift in (("N", -1.2), ("CA", 0.0), ("C", 1.2)):
                yield (
                    c,
                    chain_id,
                    i,
                    restype_1to3.get(letter, "UNK"),
                    name,
                    3.8 * i + shift,
                    30.0 * c,
                )


def origin(positions):
    """The (chain, residue) that each CA of an atom37 array came from."""
    return np.rint(positions[:, 1, :2] / (3.8, 30)).astype(int)[:, ::-1].tolist()


def mmcif(chains, released="2000-01-01", resolution=2.0, header=True):
    """Label ids run A, B, ... whatever the author ids are. Equal sequences are one entity."""
    entity = {s: n for n, s in enumerate(dict.fromkeys(chains.values()), 1)}
    lines = ["data_test"]
    if header:
        lines += [f"_refine.ls_d_res_high {resolution}"]
        lines += [f"_pdbx_audit_revision_history.revision_date {released}"]
        lines += ["loop_", "_entity.id", "_entity.type", *(f"{n} polymer" for n in entity.values())]
        lines += ["loop_", *(f"_entity_poly_seq.{tag}" for tag in ("entity_id", "num", "mon_id"))]
        for sequence, n in entity.items():
            lines += [f"{n} {i} {restype_1to3.get(x, 'UNK')}" for i, x in enumerate(sequence, 1)]
    tags = (
        "group_PDB id type_symbol label_atom_id label_alt_id label_comp_id label_asym_id "
        "label_entity_id label_seq_id Cartn_x Cartn_y Cartn_z auth_seq_id auth_asym_id"
    )
    lines += ["loop_", *(f"_atom_site.{tag}" for tag in tags.split())]
    for serial, (c, chain_id, i, residue, name, x, y) in enumerate(_atoms(chains), 1):
        place = f"{chr(65 + c)} {entity[chains[chain_id]]} {i + 1}"
        lines.append(
            f"ATOM {serial} {name[0]} {name} . {residue} {place} {x:.2f} {y} 0 {i + 11} {chain_id}"
        )
    return "\n".join(lines) + "\n"


def pdb(chains, b_factor=lambda residue: 90.0):
    return "".join(
        f"ATOM  {serial:5}  {name:<3} {residue} {chain_id}{i + 1:4}    "
        f"{x:8.3f}{y:8.3f}{0:8.3f}{1:6.2f}{b_factor(i):6.2f}           {name[0]}\n"
        for serial, (_, chain_id, i, residue, name, x, y) in enumerate(_atoms(chains), 1)
    )


def a3m(*rows):
    return "".join(f">row{i}\n{row}\n" for i, row in enumerate(rows))


def mutants(sequence, count, seed=0):
    """Distinct rows that keep the first half of the sequence."""
    half = len(sequence) // 2
    tails = np.random.default_rng(seed).choice(list(restype_1to3), (count, len(sequence) - half))
    return [sequence[:half] + "".join(tail) for tail in tails]


def hhr(query, *hits):
    """Each hit is (name, query start, aligned query, template start, aligned template, score)."""
    lines = ["Query         q", f"Match_columns {len(query)}", "", " No Hit", ""]
    for number, (name, q_start, q_text, t_start, t_text, score) in enumerate(hits, 1):
        columns = sum("-" not in pair for pair in zip(q_text, t_text, strict=True))
        q_end = q_start + len(q_text.replace("-", ""))
        t_end = t_start + len(t_text.replace("-", ""))
        lines += [
            f"No {number}",
            f">{name} a protein",
            f"Probab=99.0  E-value=1e-9  Aligned_cols={columns}  Sum_probs={score}",
            "",
            f"Q q {q_start + 1:16} {q_text} {q_end:4} ({len(query)})",
            f"T {name} {t_start + 1:11} {t_text} {t_end:4} (99)",
            "",
        ]
    return "\n".join(lines) + "\n"


def make_set(root, entries, kind="train", **paths):
    """A structure for each entry of {id: {chain: sequence}}, and an alignment for each chain."""
    for entry_id, chains in entries.items():
        write(root / "mmcif" / f"{entry_id}.cif", mmcif(chains))
        for chain_id, sequence in chains.items():
            text = a3m(sequence, *mutants(sequence, 2))
            write(root / "alignments" / f"{entry_id}_{chain_id}" / "hits.a3m", text)
    return DataSource(kind, root / "mmcif", root / "alignments", **paths)


def example_source(copy_to=None, **changes):
    root = shutil.copytree(EXAMPLE_DIR, copy_to) if copy_to else EXAMPLE_DIR
    source = DataSource("train", root / "mmcif", root / "alignments", root / "template_mmcif")
    return replace(source, **changes)


def open_store(source, config=None):
    config = config or settings()
    return ChainStore(source, build_catalog(source, config), config)


def load_all(source, config=None):
    store = open_store(source, config)
    return {store.catalog.name(i): store.load(i) for i in range(len(store.catalog))}


def forbid_parsing(monkeypatch):
    for module, name in ((msas, "classify"), (library, "classify"), (structures, "read_structure")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("parsed a cached file"))


def assert_same_chains(ours, theirs):
    """Every field of every chain is equal."""

    def plain(value):
        if hasattr(value, "__dataclass_fields__"):
            return {name: plain(item) for name, item in vars(value).items()}
        return (
            (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
        )

    assert list(ours) == list(theirs)
    for name in ours:
        assert plain(ours[name]) == plain(theirs[name]), name
