#!/usr/bin/env python3
"""Turn fusions back on, after an edit of a layer that you have made in its fusion too."""

import sys

from openfold.benchmarks.fingerprints import record

if __name__ == "__main__":
    if faults := record():
        sys.exit(
            "\n  ".join(["Nothing is recorded, since these differ from their layers:", *faults])
        )
