"""The tables of `openfold.settings.rules`, from when rules went by the last part of a key."""

from openfold.settings.keys import leaf_name
from openfold.settings.rules import declared_rules

BACKENDS = ("auto", "portable", "triton", "reference")
RULES = {leaf_name(key): rule for key, rule in declared_rules().items()}
SECTIONS = frozenset(section for key in declared_rules() for section in key.split(".")[:-1])
