"""The logs that come with the package."""

from pathlib import Path

from tuner.database.location import Location

FOLDER = Path(__file__).parents[2] / "tuning_logs"


def shipped_winners() -> list[Location]:
    """A small log for each device, which is all that compiling reads."""
    return [Location(path) for path in sorted(FOLDER.glob("*.jsonl"))]


def shipped_trials() -> list[Location]:
    """The searches that found those winners, which the cost model learns from."""
    return [Location(path) for path in sorted(FOLDER.glob("trials/*.jsonl.gz"))]
