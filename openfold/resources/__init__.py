"""Data that ships with the package. `example/README.md` describes and credits the example."""

from pathlib import Path

EXAMPLE_DIR = Path(__file__).parent / "example"
EXAMPLE_MAX_TEMPLATE_DATE = "2021-10-10"
CAMEO_TARGETS = Path(__file__).parent / "cameo_targets.txt"
