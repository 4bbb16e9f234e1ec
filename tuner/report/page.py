"""Fills the report's template."""

from pathlib import Path

import jinja2

from tuner.compiled.explanation import format_seconds
from tuner.database.code import code_of
from tuner.database.sql.reader import Reader
from tuner.report import plots
from tuner.report.findings import MOST_TRIALS, findings

MOST_DETAILED = 100
"""Workloads that get charts and code, which take about half a second and 150 KB each."""


def render(reader: Reader) -> str:
    rows = list(enumerate(reader.summaries(), 1))
    charted = [(f"{n}. {s.task.name}", s.best.speed_up) for n, s in rows if s.best and s.best.speed_up][-MOST_DETAILED:]
    sections = []
    for number, summary in rows[-MOST_DETAILED:]:
        found = findings(reader, summary.task)
        sections.append((number, summary, found, plots.search(found), code_of(summary.best) if summary.best else ""))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["seconds"] = format_seconds
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        rows=rows,
        overview=plots.speed_ups([name for name, _ in charted], [ratio for _, ratio in charted]) if charted else "",
        sections=sections,
        most_trials=MOST_TRIALS,
    )
