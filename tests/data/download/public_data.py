"""The bundled example, laid out as the public servers lay out the real data."""

import gzip
import io
import json
import stat
import tarfile
import zipfile

from openfold.data.readers.structure import read_structure
from openfold.resources import EXAMPLE_DIR

BUCKET = "/openproteinset"
CAMEO_LIST = "/cameo/modeling/targets/3-months/ajax/"
# The validation chain is served as an entry of its own, 9val. The entry 9dup repeats 2hhb.
STRUCTURES = {
    "2gtl": "mmcif/2gtl.cif",
    "2hhb": "mmcif/2hhb.cif",
    "9dup": "mmcif/2hhb.cif",
    "9val": "val_mmcif/2gtl.cif",
}
DUPLICATES = "2gtl_A\n2gtl_B\n2gtl_C\n9dup_A 2hhb_A\n2hhb_B 9dup_B\n9val_D\n"


def tar(members, mode="w:gz"):
    """`members` maps names, or whole headers, to content."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name) if isinstance(name, str) else name
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def link(name, target, kind=tarfile.SYMTYPE):
    header = tarfile.TarInfo(name)
    header.type, header.linkname = kind, target
    return header


def zip_link(name):
    """Its content is its target."""
    header = zipfile.ZipInfo(name)
    header.external_attr = (stat.S_IFLNK | 0o777) << 16
    return header


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def training_files():
    structures = {entry: (EXAMPLE_DIR / path).read_bytes() for entry, path in STRUCTURES.items()}
    targets = [{"pdbid": "9VAL", "pdbid_chain": "D"}, {"pdbid": "9old", "pdbid_chain": "A"}]
    files = {
        f"{BUCKET}/pdb_mmcif.zip": zipped(
            {f"mmcif_files/{e}.cif": c for e, c in structures.items()}
        ),
        f"{BUCKET}/duplicate_pdb_chains.txt": DUPLICATES.encode(),
        "/wwpdb/data/status/obsolete.dat": b"OBSLTE    18-JUL-84 1HHB     2HHB\n",
        "/clusters/clusters-by-entity-40.txt": b"2GTL_1\n2GTL_2\n2GTL_3\n2HHB_1 9DUP_1\n2HHB_2\n",
        CAMEO_LIST: json.dumps({"aaData": targets}).encode(),
        **_caches(),
    }
    for entry, content in structures.items():
        path = f"/pdb_snapshot/data/structures/divided/mmCIF/{entry[1:3]}/{entry}.cif.gz"
        files[path] = gzip.compress(content, 1)
    for folder in EXAMPLE_DIR.glob("*alignments/*"):
        chain = f"{BUCKET}/pdb/{folder.name.replace('2gtl_D', '9val_D')}"
        files[f"{chain}/a3m/uniref90_hits.a3m"] = (folder / "globin_hits.a3m").read_bytes()
        files[f"{chain}/hhr/pdb70_hits.hhr"] = (folder / "template_hits.hhr").read_bytes()
    return files


def _caches():
    chains, entries = {}, {}
    for entry, path in STRUCTURES.items():
        structure = read_structure(EXAMPLE_DIR / path)
        header = {"release_date": str(structure.release_date), "resolution": structure.resolution}
        sequences = {name: chain.sequence for name, chain in structure.chains.items()}
        chains |= {f"{entry}_{name}": header | {"seq": seq} for name, seq in sequences.items()}
        entries[entry] = header | {
            "chain_ids": list(sequences),
            "seqs": list(sequences.values()),
            "no_chains": len(sequences),
        }
    return {
        f"{BUCKET}/data_caches/chain_data_cache.json": json.dumps(chains).encode(),
        f"{BUCKET}/data_caches/mmcif_cache.json": json.dumps(entries).encode(),
    }
