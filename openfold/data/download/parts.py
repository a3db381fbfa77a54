"""The parts that can be asked for, and their groups."""

from collections.abc import Callable, Iterable
from functools import partial

from openfold.data.download import archives, cameo, layout, openproteinset
from openfold.data.download.items import Item, Request
from openfold.errors import InputError, nearest

Planner = Callable[[Request], list[Item]]


def _clusters(request: Request) -> list[Item]:
    return [Item((request.file("clusters", layout.CLUSTERS, layout.CLUSTERS),))]


PARTS: dict[str, Planner] = {
    "structures": openproteinset.structures,
    "alignments": openproteinset.alignments,
    "caches": partial(openproteinset.whole_folder, layout.CACHES),
    "clusters": _clusters,
    "cameo": cameo.structures,
    "alignment_db": partial(openproteinset.whole_folder, layout.ALIGNMENT_DB),
    "distillation": openproteinset.distillation,
    "params": archives.PARAMS.items,
    "openfold_params": partial(openproteinset.whole_folder, "openfold_params"),
    **{name: archive.items for name, archive in archives.DATABASES.items()},
    "colabfold_envdb": archives.COLABFOLD_ENVDB.items,
}

# What can be planned only after a part has arrived, in order: (that part, a label, the planner).
FOLLOW_UPS: tuple[tuple[str, str, Planner], ...] = (
    ("cameo", "cameo alignments", cameo.alignments),
    ("structures", "templates", openproteinset.templates),
)

_BOTH_SIZES = ("uniref90", "mgnify", "uniprot", "pdb70", "pdb_seqres")
GROUPS = {
    "training": ("structures", "alignments", "caches", "clusters", "cameo"),
    "weights": ("params", "openfold_params"),
    "databases": (*_BOTH_SIZES, "bfd", "uniref30"),
    "reduced_databases": (*_BOTH_SIZES, "small_bfd"),
}
_TRAINING_ON_A_LIST = ("structures", "alignments")


def select_parts(names: Iterable[str], by_chain: bool) -> list[str]:
    """Expand groups. For a list of chains, `training` leaves out the tables of the whole PDB."""
    groups = GROUPS | ({"training": _TRAINING_ON_A_LIST} if by_chain else {})
    chosen: set[str] = set()
    for name in names:
        if name not in groups and name not in PARTS:
            hint = nearest(name, [*groups, *PARTS])
            raise InputError(f"--parts: there is no part '{name}'. Did you mean '{hint}'?")
        chosen.update(groups.get(name, [name]))
    if by_chain and not chosen.intersection(_TRAINING_ON_A_LIST):
        raise InputError("--chains limits the parts structures and alignments; neither was chosen.")
    return [name for name in PARTS if name in chosen]
