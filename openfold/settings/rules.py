"""The values that each setting may take, as `config.py` declares them."""

from typing import Any

from openfold import config as config_file
from openfold.allowed import Rule, Setting, as_setting
from openfold.settings.keys import flatten, leaf_name, unknown_key

PRECISIONS = {
    **dict.fromkeys(["32", "32-true", "fp32", "float32"], "32"),
    **dict.fromkeys(["bf16", "bf16-mixed", "bf16-true", "bfloat16"], "bf16"),
    **dict.fromkeys(["16", "16-mixed", "16-true", "fp16", "float16"], "16"),
}


def declared_rules() -> dict[str, Rule]:
    """The rule of every dotted key."""
    return {key: as_setting(x).rule for key, x in flatten(config_file.declarations()).items()}


def linked_keys() -> dict[str, list[str]]:
    """For each key that is one value with others, all of those keys."""
    groups: dict[Setting, list[str]] = {}
    for key, declared in flatten(config_file.declarations()).items():
        if isinstance(declared, Setting) and declared.is_linked:
            groups.setdefault(declared, []).append(key)
    return {key: group for group in groups.values() for key in group}


def check_value(key: str, value: Any) -> None:
    """`key` is a whole dotted key, or anything that ends in a setting's name."""
    rules = declared_rules()
    namesakes = (rule for other, rule in rules.items() if leaf_name(other) == leaf_name(key))
    rule = rules.get(key) or next(namesakes, None)
    if rule is None:
        raise unknown_key(key, rules)
    rule.check(key, value)
