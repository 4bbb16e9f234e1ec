"""`tune export`, `import`, `prune`, `migrate` and `report`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from tuner.cli import display
from tuner.cli.outputs import check_output, refuse_log
from tuner.database.location import REVISIONS, Location, locate
from tuner.database.log import read_log, write_lines, write_log
from tuner.database.sql.reader import Reader
from tuner.database.upkeep.merge import merged
from tuner.errors import ArgumentError, BadDatabaseError
from tuner.files import atomic_write


def _count(number: int) -> str:
    return f"{number:,} record{'s' * (number != 1)}"


@contextmanager
def _existing(location: Location) -> Iterator[Reader]:
    """Opens a database that must exist, so that a mistyped --db is not taken for an empty one."""
    with Reader(location) as reader:
        if reader.revision is None:
            raise BadDatabaseError(f"there is no tuning database at {location}; check --db, or run `tune run` first")
        yield reader


def export(path: Path, db: str | None, best: bool, replace: bool) -> None:
    to_output = str(path) == "-"
    check_output(Path("/dev/stdout") if to_output else path, db)
    with _existing(locate(db)) as reader:
        records = reader.everything(best)
        if to_output:
            write_lines(sys.stdout.buffer, records)
            sys.stdout.flush()
            return
        if not replace and path.is_file():
            try:
                records = merged(reader, path, best)
            except ArgumentError as error:
                raise ArgumentError(f"cannot merge into {path}; mend it, or pass --replace ({error})") from None
        display.note(f"Wrote {_count(write_log(path, records))} to {path}.")


def import_logs(paths: Sequence[Path], db: str | None) -> None:
    from tuner.database.sql.store import Store

    for path in paths:
        if not path.exists():
            raise ArgumentError(f"cannot read {path}: there is no such file")
    store = Store(locate(db))
    read, new = store.add(record for path in paths for record in read_log(path))
    print(display.printable(f"Added {_count(new)} to {store.location}, which had the other {read - new:,} already."))


def prune(db: str | None, keep: int, confirmed: bool) -> None:
    from tuner.database.upkeep.prune import find_surplus, remove

    with _existing(location := locate(db)):
        pass
    surplus = find_surplus(location, keep)
    if not surplus:
        print("There is nothing to remove.")
        return
    display.columns(
        ["Id", "Records", "Workload"],
        [(s.task.key[:8], s.records, f"{s.task.label} on {s.task.device}") for s in surplus],
    )
    total = _count(sum(each.records for each in surplus))
    print(f"{total} to remove. Each workload keeps its winner, its failures, and its best {keep:,} of the rest.")
    if confirmed or (sys.stdin.isatty() and typer.confirm("Remove them?")):
        remove(location, surplus)
        print(f"Removed {total}.")
    else:
        print("Nothing was removed. Pass --yes to remove them.")


def migrate(db: str | None) -> None:
    from tuner.database.sql.store import Store

    store = Store(locate(db), migrates=True)
    was = {None: "was given", REVISIONS[-1]: "already has"}.get(store.found, f"went from schema {store.found} to")
    print(display.printable(f"{store.location} {was} schema {REVISIONS[-1]}."))


def report(path: Path, db: str | None) -> None:
    from tuner.report.page import render

    check_output(path, db)
    refuse_log(path, "an HTML file")
    with _existing(locate(db)) as reader:
        page = render(reader)
    try:
        with atomic_write(path) as file:
            file.write(page.encode())
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
    display.note(f"Wrote {path}.")
