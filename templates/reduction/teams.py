"""How the work-items of a GPU share reductions: a team for each result, and one or more teams in a work-group."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum
from tuner.backends.ir.grammar import Expr
from tuner.backends.runtime.device import Device
from tuner.templates.lowering.teams import Team
from tuner.templates.reduction.sweep import Vectorisation
from tuner.templates.scheduling.grid import Grid
from tuner.templates.scheduling.knobs import BUSY_ITEMS
from tuner.templates.scheduling.loops import ceil_div, power_above, power_below, unflatten
from tuner.templates.scheduling.space import Pick

_GROUP = 256
_SECTOR_BYTES, _LINE_BYTES = 32, 128


class Teams(NamedTuple):
    """A reduction on work-groups, at the typical lengths."""

    device: Device
    along: bool
    lanes: int
    itemsize: int
    results: int  # or vectors of them
    length: int

    @property
    def _steps(self) -> int:
        return self.length // self.lanes if self.along else self.length

    @property
    def most_items(self) -> int:
        """In a work-group. Each needs local memory for at most three totals, or for one and its position."""
        limits = self.device.groups
        assert limits
        each = 32 if self.along else 24 * self.lanes
        return min(limits.items, limits.items_by_axis[0], limits.local_bytes // each)

    @property
    def _fewest(self) -> int:
        """Neighbouring teams read neighbouring vectors: a line of a large operand, and a sector of a small one."""
        vector_bytes = self.lanes * self.itemsize
        is_large = self.results * self.length * vector_bytes > 1 << 20
        return 1 if self.along else max(1, (_LINE_BYTES if is_large else _SECTOR_BYTES) // vector_bytes)

    def pick_size(self, pick: Pick) -> int:
        steps, most = self._steps, min(self.most_items, power_above(self._steps))
        filling = min(power_below(steps), _GROUP * self.device.threads // self.results)
        wanted = min(_GROUP // self._fewest, max(filling, steps // 4, 8) if self.along else filling)
        wanted = 1 if self.device.is_host or steps < 8 else wanted
        return pick("team", (1, 8, 16, 32, 64, 128, 256), wanted, lambda n: n == 1 or n <= most)

    def in_a_group(self, size: int) -> int:
        """How many teams of this size should make a work-group."""
        wanted = max(self._fewest, BUSY_ITEMS // size, min(_GROUP // size, self.results // self.device.threads))
        return power_below(min(wanted, self.most_items // size, power_above(self.results)))


@contextmanager
def team_items(k: Builder, grid: Grid, vectors: Vectorisation) -> Iterator[tuple[Expr, Expr, Team]]:
    """Yields the grid row, the grid column, and the work-item's team. Teams past the end repeat the last one."""
    if vectors.team == 1:
        with grid.items(k) as (row, column):
            yield row, column, Team()
        return
    assert grid.group
    teams, results, order = grid.group[0], grid.rows * grid.columns, 1 if vectors.along else -1
    items = teams * vectors.team
    with k.grid([ceil_div(results, teams) * items], [items]) as (item,):
        number, member = unflatten(k, k.let(item % items), [teams, vectors.team][::order])[::order]
        result = k.let(minimum(item // items * teams + number, results - 1))
        team = Team(vectors.team, member, teams, number, vectors.along)
        yield k.let(result // grid.columns), k.let(result % grid.columns), team
