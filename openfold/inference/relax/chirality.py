"""A force that keeps chiral centres from turning inside out.

Amber has no such term, so untangling a bad clash can leave a D-amino acid, which no check for
violations would notice. The force is zero for any geometry near the normal one.
"""

import numpy as np
import openmm
from openmm import app, unit

# A centre, two neighbours that span a plane with it, and one on each side of that plane.
_ALPHA_CARBON = ("CA", "N", "C", "CB", "HA")
_BETA_CARBONS = {"ILE": ("CB", "CA", "CG1", "CG2", "HB"), "THR": ("CB", "CA", "OG1", "CG2", "HB")}

_LEAST_VOLUME = 1e-3  # nm³; normal ones are 1.7e-3 to 2.7e-3
_STIFFNESS = 4e8  # kJ/mol/nm⁶
_ENERGY = (
    f"{_STIFFNESS} * min(0, side * volume - {_LEAST_VOLUME})^2;"
    "volume = (x2-x1) * ((y3-y1)*(z4-z1) - (z3-z1)*(y4-y1))"
    " + (y2-y1) * ((z3-z1)*(x4-x1) - (x3-x1)*(z4-z1))"
    " + (z2-z1) * ((x3-x1)*(y4-y1) - (y3-y1)*(x4-x1))"
)


def chirality_restraints(model: app.Modeller) -> openmm.Force:
    """Each centre keeps the hand that its heavy atoms have now."""
    positions = np.array(model.positions.value_in_unit(unit.nanometer))
    force = openmm.CustomCompoundBondForce(4, _ENERGY)
    force.addPerBondParameter("side")
    for residue in model.topology.residues():
        index = {atom.name: atom.index for atom in residue.atoms()}
        for names in (_ALPHA_CARBON, _BETA_CARBONS.get(residue.name)):
            if names and index.keys() >= set(names):
                centre, *plane, heavy, hydrogen = (index[name] for name in names)
                side = float(np.sign(np.linalg.det(positions[[*plane, heavy]] - positions[centre])))
                force.addBond([centre, *plane, heavy], [side])
                force.addBond([centre, *plane, hydrogen], [-side])
    return force
