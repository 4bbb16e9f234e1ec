"""Fills the report's template."""

from pathlib import Path

import jinja2

from tuner.compiled.explanation import format_seconds
from tuner.database.code import code_of
from tuner.database.records import MINIMIZE
from tuner.database.sql.reader import Reader
from tuner.report import plots
from tuner.report.findings import MOST_TRIALS, findings
from tuner.report.groups import grouped

MOST_DETAILED = 100
"""Workloads that get charts and code, which take about half a second and 150 KB each."""
_MOST_BARS = 20


def render(reader: Reader) -> str:
    groups = grouped(reader.summaries())
    rows = list({row.number: row for group in groups for row in group.rows}.values())
    sections, searched = {}, [row for row in rows if not row.summary.is_default_only]
    for number, (task, trials, best), _ in searched[:MOST_DETAILED]:
        found, has_code = findings(reader, task), best and task.template != MINIMIZE
        sections[number] = found, plots.search(found) if trials > 1 else "", code_of(best) if best and has_code else ""
    gains = [
        (row.summary.task, best.speed_up) for row in searched if (best := row.summary.best) and row.summary.trials > 1
    ]
    charted = [(f"{task.id} {task.name}", gain) for task, gain in gains if gain][:_MOST_BARS]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["seconds"] = format_seconds
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        groups=groups,
        detailed=[row for row in rows if row.number in sections],
        left_out=len(searched) - len(sections),
        overview=plots.speed_ups([name for name, _ in charted], [ratio for _, ratio in charted]) if charted else "",
        sections=sections,
        most_trials=MOST_TRIALS,
    )
