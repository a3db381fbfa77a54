import ast

import pytest

from openfold.ops.fingerprint import reach_of
from openfold.syntax import digest

STOCK = """
import math
SCALE = 2.0
def helper(x, power=2):
    return math.sin(x) ** power * SCALE
def layer(x):
    return helper(x) + 1
"""


@pytest.fixture
def load(tmp_path):
    def load(source):
        path = tmp_path / f"version_{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source)
        namespace = {"__name__": "fork"}
        exec(compile(source, path, "exec"), namespace)
        return namespace["layer"], path

    return load


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("+ 1", "+ 2", True),
        ("+ 1", "+ 1.0", True),
        ("SCALE = 2.0", "SCALE = 3.0", True),
        ("power=2", "power=3", True),
        ("math.sin", "math.cos", True),
        ("import math", "import cmath\nmath = type(cmath)('m'); math.sin = cmath.cos", True),
        ("def layer(x):", "\n\n# A comment\ndef layer(x: int) -> int:\n    'Words.'", False),
        ("helper(x) + 1", "(\n helper(x,)\n +1)", False),
        ("import math", "import math\ndef unrelated(): pass", False),
    ],
)
def test_only_what_can_change_a_result_changes_the_fingerprint(load, old, new, counts):
    before, after = (reach_of(load(s)[0]).digests for s in (STOCK, STOCK.replace(old, new)))
    assert list(before) == ["fork:layer", "fork:helper"] and None not in after.values()
    assert (before != after) == counts


def test_the_file_does_not_vouch_for_other_code_that_was_loaded_from_it(load):
    edited, path = load(STOCK.replace("+ 1", "+ 2"))
    path.write_text("# moved down\n" + STOCK)
    assert reach_of(edited).digests == {"fork:layer": None}
    helpers = (function.__globals__["helper"] for function in (edited, load(STOCK)[0]))
    moved, unmoved = (reach_of(helper).digests for helper in helpers)
    assert moved == unmoved and None not in moved.values()


def test_the_digest_is_the_one_that_python_3_11_to_3_14_give():
    source = (
        "class A:\n def f(s, /, x=1, *, y):\n  return [f'{i!r:>{x}} Å' for i in y[1:, ...] if i]"
    )
    assert digest(ast.parse(source)) == "d2fe547151a7dc5e"
