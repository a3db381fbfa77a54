"""The time of `openfold split` on a made-up set: `python -m openfold.benchmarks.splitting 5000`.

Family sizes follow a power law, and members differ from their ancestor by BLOSUM62's substitutions
and by gaps. Lengths are log-normal about 230. A fifth of the entries are complexes, and a tenth of
those hold a peptide. No two chains are copies, which is harder than the PDB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from openfold.data.homology.measure import LETTERS, blosum62
from openfold.files import write_json
from openfold.np import residue_constants as rc

_PER_THOUSAND = [83, 55, 41, 55, 14, 39, 67, 71, 23, 59, 97, 58, 24, 39, 47, 66, 53, 11, 29, 69]
_FREQUENCIES = np.array(_PER_THOUSAND) / 1000
_LARGEST_FAMILY = 0.03


def families(chains: int, rng: np.random.Generator) -> Iterator[list[str]]:
    odds = _FREQUENCIES * 2 ** (blosum62()[:20, :20] / 2) * (1 - np.eye(20))
    substitutions = np.cumsum(odds / odds.sum(axis=1, keepdims=True), axis=1)

    def descendant(ancestor: np.ndarray, rates: np.ndarray) -> str:
        distance = rng.uniform(0.01, 1.2)
        others = (substitutions[ancestor] < rng.random((len(ancestor), 1))).sum(axis=1)
        codes = np.where(rng.random(len(ancestor)) < np.exp(-distance * rates), ancestor, others)
        text = "".join(LETTERS[code] for code in codes)
        for place in rng.integers(len(text), size=rng.poisson(distance * len(text) / 60)):
            inserted = _random_sequence(rng.integers(5), rng)
            text = text[:place] + inserted + text[place + rng.integers(5) :]
        return text

    while chains > 0:
        size = min(int(rng.zipf(2)), 1 + int(_LARGEST_FAMILY * chains))
        length = int(np.clip(rng.lognormal(np.log(230), 0.6), 40, 2000))
        ancestor, rates = rng.choice(20, length, p=_FREQUENCIES), rng.exponential(size=length)
        yield [descendant(ancestor, rates) for _ in range(size)]
        chains -= size


def _random_sequence(length: int | np.integer, rng: np.random.Generator) -> str:
    return "".join(rng.choice(list(LETTERS[:20]), int(length), p=_FREQUENCIES))


def made_up_entries(chains: int) -> list[dict[str, str]]:
    rng = np.random.default_rng(0)
    waiting = [sequence for family in families(chains, rng) for sequence in family]
    rng.shuffle(waiting)
    entries = []
    while waiting:
        entries.append(entry := {"A": waiting.pop()})
        if waiting and rng.random() < 0.2:
            partner, is_peptide = waiting.pop(), rng.random() < 0.1
            entry["B"] = _random_sequence(rng.integers(6, 25), rng) if is_peptide else partner
    return entries


def _pdb_lines(entry: dict[str, str]) -> Iterator[str]:
    serials = count(1)
    for place, (chain_id, sequence) in enumerate(entry.items()):
        for number, letter in enumerate(sequence, 1):
            name = rc.restype_1to3[letter]
            rest = f"{name} {chain_id}{number:4}    {3.8 * number:8.3f}{30 * place:8.3f}"
            for depth, atom in enumerate(rc.residue_atoms[name]):
                yield f"ATOM  {next(serials):5}  {atom:<3} {rest}{depth:4}.000  1.00 20.00\n"


def _write_set(folder: Path, chains: int, from_cache: bool) -> list[str | Path]:
    entries = {f"entry{n}": entry for n, entry in enumerate(made_up_entries(chains))}
    (structures := folder / "structures").mkdir()
    for name, entry in entries.items():
        (structures / f"{name}.pdb").write_text("" if from_cache else "".join(_pdb_lines(entry)))
    arguments: list[str | Path] = [structures, folder / "split", "--feature_cache_dir", folder]
    if not from_cache:
        return arguments
    records = {name: {"chain_ids": [*e], "seqs": [*e.values()]} for name, e in entries.items()}
    write_json(cache := folder / "mmcif_cache.json", records)
    return [*arguments, "--mmcif_data_cache_path", cache]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the command.")
    parser.add_argument("chains", type=int)
    parser.add_argument("--from_cache", action="store_true", help="read no structure file")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments = _write_set(Path(folder), args.chains, args.from_cache)
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "openfold", "split", *arguments, *flags])
        seconds, used = time.perf_counter() - start, os.times()
    print(f"\n{seconds:.0f} s, {used.children_user + used.children_system:.0f} CPU s")
    return done.returncode


if __name__ == "__main__":
    sys.exit(main())
