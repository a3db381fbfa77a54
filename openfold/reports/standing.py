"""How a training run stands: its `summary.json`."""

from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from openfold.errors import InputError
from openfold.files import read_json, write_json

SUMMARY_FORMAT = 1
SUMMARY_NAME = "summary.json"
STATUSES = ("running", "finished", "stopped early", "stopped", "failed")
_MOST_BYTES = 1 << 20
_LARGEST = 1e100


@dataclass(frozen=True)
class Scored:
    step: int
    value: float


@dataclass(frozen=True)
class Standing:
    status: str  # one of STATUSES
    step: int
    last_step: int  # where the run is planned to end
    seconds_left: float | None = None
    metric: str = "lddt_ca"  # a `val/` name without the prefix
    higher_is_better: bool = True
    start: Scored | None = None
    best: Scored | None = None
    last: Scored | None = None
    from_weights: bool = False
    take: str | None = None  # the name of the weights file to take
    verdict: str = ""


def write_standing(run_dir: str | Path, standing: Standing) -> None:
    """A number that is not finite is written as null."""
    content = asdict(standing, dict_factory=lambda pairs: {k: _finite(v) for k, v in pairs})
    written = datetime.now(UTC).isoformat(timespec="seconds")
    header = {"openfold_format": SUMMARY_FORMAT, "written": written}
    write_json(Path(run_dir, SUMMARY_NAME), header | content)


def read_standing(run_dir: str | Path) -> Standing | None:
    """None for a run without the file. A damaged or newer one is an `InputError`."""
    dated = read_dated_standing(run_dir)
    return dated[0] if dated else None


def read_dated_standing(run_dir: str | Path) -> tuple[Standing, datetime] | None:
    """As `read_standing`, with the time of writing."""
    path = Path(run_dir, SUMMARY_NAME)
    if not path.is_file():
        return None
    content = read_json(path, _MOST_BYTES)
    version = content.get("openfold_format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > SUMMARY_FORMAT:
        raise InputError(f"{path}: has format {version}, from a newer release; please update")
    try:
        if version != SUMMARY_FORMAT:
            raise ValueError("it has no openfold_format")
        known = [field.name for field in fields(Standing) if field.name in content]
        standing = Standing(**{name: _checked(name, content[name]) for name in known})
        return standing, datetime.fromisoformat(content["written"]).astimezone(UTC)
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path}: not the summary of a run ({error})") from error


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not abs(value) < _LARGEST else value


def _checked(name: str, value: Any) -> Any:
    if name in ("start", "best", "last"):
        if value is None:
            return None
        score = _checked("value", value["value"])
        return Scored(_checked("step", value["step"]), float("nan" if score is None else score))
    if name in ("step", "last_step"):
        fits = isinstance(value, int) and 0 <= value < _LARGEST
    elif name in ("seconds_left", "value"):
        fits = value is None or (isinstance(value, int | float) and abs(value) < _LARGEST)
    elif name in ("higher_is_better", "from_weights"):
        fits = isinstance(value, bool)
    elif name == "status":
        fits = value in STATUSES
    else:
        fits = isinstance(value, str) or (name == "take" and value is None)
    if not fits:
        raise ValueError(f"{name} is {value!r:.60}")
    return value
