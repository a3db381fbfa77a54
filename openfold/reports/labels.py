"""Short names that tell files and folders apart."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from openfold.reports.text import one_line


def distinct_labels(paths: Sequence[Path]) -> list[str]:
    """The shortest end of each path that no other path has. Repeats are numbered."""

    def end(path: Path, parts: int) -> str:
        return one_line(Path(*path.parts[-parts:]).as_posix())

    labels = []
    for path in paths:
        parts, others = 1, [other for other in paths if other != path]
        while parts < len(path.parts) and end(path, parts) in (end(o, parts) for o in others):
            parts += 1
        labels.append(end(path, parts))
    taken, repeats = set(labels), Counter[str]()
    for place, label in enumerate(labels):
        repeats[label] += 1
        if repeats[label] > 1:
            while (numbered := f"{label} ({repeats[label]})") in taken:
                repeats[label] += 1
            labels[place] = numbered
    return labels
