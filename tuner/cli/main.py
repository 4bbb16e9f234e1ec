"""The entry point, and the exit status for each way that a command can end."""

import io
import logging
import sys

from tuner.errors import TunerError

_INTERRUPTED = 130


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot write
    try:
        status = _run(sys.argv[1:] or ["--help"])
    except KeyboardInterrupt:
        status = _INTERRUPTED
    if status == _INTERRUPTED:  # Typer also returns this status on Ctrl-C
        kept = " What was measured is recorded, and the next run goes on from there."
        print("Interrupted." + kept * (sys.argv[1:2] == ["run"]), file=sys.stderr)
    sys.exit(status)


def _run(words: list[str]) -> int | None:
    # Imported here, where Ctrl-C is handled, because these imports take half a second.
    import typer

    from tuner.cli import commands, display

    logging.getLogger("tuner").handlers = [display.NoteHandler()]
    try:
        status: int | None = commands.app(words, prog_name="tune", standalone_mode=False)
        return status
    except TunerError as error:
        display.error(str(error))
        return 2 if isinstance(error, ValueError | TypeError) else 1
    except OSError as error:
        display.error(str(error))
        return 1
    except MemoryError:
        display.error("out of memory; try smaller inputs")
        return 1
    except typer.Abort:
        return _INTERRUPTED
    except Exception as error:
        # Typer's usage errors come from a copy of Click that it does not export.
        if not hasattr(error, "format_message"):
            raise
        display.error(f"{error.format_message()} (see tune --help)")
        return 2
