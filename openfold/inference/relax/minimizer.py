"""A protein as an OpenMM system, minimised with its heavy atoms held near where they were."""

import io
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import openmm
from ml_collections import ConfigDict
from openmm import app, unit
from pdbfixer import PDBFixer

from openfold.errors import InputError
from openfold.inference.relax.chirality import chirality_restraints
from openfold.np import residue_constants as rc
from openfold.np.protein import Protein

_FORCE_FIELD = "amber99sb.xml"
_ACCELERATORS = ("CUDA", "HIP", "OpenCL")
_N, _CA, _C, _CB = (rc.atom_order[name] for name in ("N", "CA", "C", "CB"))
_NM_PER_ANGSTROM = 0.1


def platforms_to_try(preferred: str | None) -> list[str]:
    """The preferred platform, or else the GPU platforms that loaded; then the CPU."""
    loaded = [
        openmm.Platform.getPlatform(i).getName() for i in range(openmm.Platform.getNumPlatforms())
    ]
    first = [preferred] if preferred else [name for name in _ACCELERATORS if name in loaded]
    return list(dict.fromkeys([*first, "CPU" if "CPU" in loaded else "Reference"]))


class Minimizer:
    """Hydrogens and missing atoms are added for the force field, and are not returned."""

    def __init__(self, protein: Protein, config: ConfigDict, platform_name: str) -> None:
        self._protein, self._config = protein, config
        platform = openmm.Platform.getPlatformByName(platform_name)
        force_field = app.ForceField(_FORCE_FIELD)
        segments = _segments(protein)
        model = _complete_model(protein, segments, force_field, platform)

        # Where each atom of `protein` is in the system: (particle, residue, atom37 slot).
        rows = np.concatenate(segments)
        self._particles, self._rows, self._slots = np.array(
            [
                (atom.index, row, rc.atom_order[atom.name])
                for row, residue in zip(rows, model.topology.residues(), strict=True)
                for atom in residue.atoms()
                if atom.name in rc.atom_order and protein.atom_mask[row, rc.atom_order[atom.name]]
            ]
        ).T
        self._restraints = self._new_restraints()
        system = force_field.createSystem(model.topology, constraints=app.HBonds)
        system.addForce(self._restraints)
        system.addForce(chirality_restraints(model))
        # A context needs an integrator, though no dynamics are run.
        self._context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
        self._context.setPositions(model.positions)

    def minimize(self, free: np.ndarray) -> Protein:
        """Go on from the last result, restraining to it all residues but the `free` ones."""
        anchors = self._positions()[self._particles] * _NM_PER_ANGSTROM
        for index, (particle, row) in enumerate(zip(self._particles, self._rows, strict=True)):
            parameters = [float(not free[row]), *anchors[index].tolist()]
            self._restraints.setParticleParameters(index, int(particle), parameters)
        self._restraints.updateParametersInContext(self._context)
        openmm.LocalEnergyMinimizer.minimize(
            self._context, self._config.tolerance, self._config.max_iterations
        )
        positions = self._protein.atom_positions.copy()
        positions[self._rows, self._slots] = self._positions()[self._particles]
        if not np.isfinite(positions[self._rows, self._slots]).all():
            raise openmm.OpenMMException("the minimised coordinates are not finite")
        return replace(self._protein, atom_positions=positions)

    def _positions(self) -> np.ndarray:
        state = self._context.getState(getPositions=True)
        return state.getPositions(asNumpy=True).value_in_unit(unit.angstrom)

    def _new_restraints(self) -> openmm.CustomExternalForce:
        force = openmm.CustomExternalForce("0.5 * k * held * ((x-x0)^2 + (y-y0)^2 + (z-z0)^2)")
        stiffness = self._config.stiffness * unit.kilocalories_per_mole / unit.angstrom**2
        force.addGlobalParameter("k", stiffness)
        for name in ("held", "x0", "y0", "z0"):
            force.addPerParticleParameter(name)
        for particle in self._particles.tolist():
            force.addParticle(particle, [0.0] * 4)
        return force


def _segments(protein: Protein) -> list[np.ndarray]:
    """The rows of each unbroken peptide. Each gets its own ends, so that no bond spans a gap.

    Amber has no parameters for a lone residue, which therefore stays where it is.
    """
    rows = np.flatnonzero(protein.atom_mask[:, [_N, _CA, _C]].all(-1))
    broken = (np.diff(rows) != 1) | (np.diff(protein.residue_index[rows]) != 1)
    if protein.chain_index is not None:
        broken |= np.diff(protein.chain_index[rows]) != 0
    segments = [part for part in np.split(rows, np.flatnonzero(broken) + 1) if len(part) > 1]
    if not segments:
        raise InputError("there are no two neighbouring residues with N, CA and C atoms")
    return segments


def _complete_model(
    protein: Protein,
    segments: list[np.ndarray],
    force_field: app.ForceField,
    platform: openmm.Platform,
) -> app.Modeller:
    # PDBFixer reads only files.
    text = io.StringIO()
    app.PDBFile.writeFile(*_heavy_atoms(protein, segments), text)
    fixer = PDBFixer(pdbfile=io.StringIO(text.getvalue()), platform=platform)
    fixer.missingResidues = {}
    fixer.findMissingAtoms()
    with _fixed_python_seed():
        fixer.addMissingAtoms(seed=1)
        model = app.Modeller(fixer.topology, fixer.positions)
        model.addHydrogens(force_field, platform=platform)
    return model


def _heavy_atoms(
    protein: Protein, segments: list[np.ndarray]
) -> tuple[app.Topology, unit.Quantity]:
    topology, positions = app.Topology(), []
    for rows in segments:
        chain = topology.addChain()
        for row in rows:
            name = rc.resnames[min(protein.aatype[row], rc.unk_restype_index)]
            if name == rc.unk_restype:
                name = "ALA" if protein.atom_mask[row, _CB] else "GLY"
            residue = topology.addResidue(name, chain)
            for atom in rc.residue_atoms[name] + (["OXT"] if row == rows[-1] else []):
                if protein.atom_mask[row, rc.atom_order[atom]]:
                    topology.addAtom(atom, app.Element.getBySymbol(atom[0]), residue)
                    positions.append(protein.atom_positions[row, rc.atom_order[atom]])
    return topology, np.array(positions, np.float64) * unit.angstrom


@contextmanager
def _fixed_python_seed() -> Iterator[None]:
    """OpenMM starts hydrogens at places drawn from Python's global generator."""
    state = random.getstate()
    random.seed(0)
    try:
        yield
    finally:
        random.setstate(state)
