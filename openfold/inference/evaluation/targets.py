"""A frozen list of targets: an evaluation covers all of them or says which it does not."""

from collections.abc import Iterable, Sequence

from openfold.data.catalog.build import pick_chain
from openfold.data.catalog.catalog import Catalog
from openfold.data.catalog.layouts import filed_id, locate
from openfold.data.readers.names import file_stem, parse_name, standard_name, without_extension


def is_named(listed: str, target: str) -> bool:
    """Whether a name of the list is the target or its entry. Only chain ids keep their case."""
    listed, (entry, chain) = without_extension(listed), parse_name(target)
    return parse_name(listed) in ((entry, chain), (entry, "")) or listed.lower() == entry


def is_listed(target: str, names: Sequence[str] | None) -> bool:
    return names is None or any(is_named(name, target) for name in names)


def has_listed_part(entry: str, names: Sequence[str] | None) -> bool:
    """Whether the list has the entry or any chain of it."""
    wanted = standard_name(entry).lower()
    return is_listed(entry, names) or any(parse_name(name)[0] == wanted for name in names or ())


def listed_chains(names: Sequence[str], catalog: Catalog) -> dict[str, list[int]]:
    """The chains that each name stands for. A file's or a chain's very name means just that."""
    chains = {catalog.name(index): index for index in range(len(catalog))}
    entries = {catalog.entry_name(e): catalog.chains_of(e) for e in range(catalog.num_entries)}

    def find(listed: str) -> list[int]:
        name, is_filed = without_extension(listed), catalog.structures.table.rows
        if listed in chains and listed not in entries:
            return [chains[listed]]
        if entry := filed_id(file_stem(listed) or name, is_filed) or filed_id(name, is_filed):
            return list(entries.get(entry, ()))
        if (place := locate(name, is_filed)) and place[1]:
            members = {catalog.chain_ids[i].decode(): i for i in entries.get(place[0], ())}
            chain_id = pick_chain(dict.fromkeys(members, ""), place[1], False)
            return [] if chain_id is None else [members[chain_id]]
        return [index for target, index in chains.items() if is_named(listed, target)]

    return {name: find(name) for name in names}


def unmatched(names: Sequence[str] | None, targets: Iterable[str]) -> list[str]:
    found = set(targets)
    return [name for name in names or () if not any(is_named(name, target) for target in found)]
