"""Work-items of one work-group that share a reduction."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.grammar import Buffer, Index
from tuner.templates.lowering.folds import State, merged

_MERGED_BY_ALL = 16
_RADIX = 8
"""A barrier costs more than reading several values, so each round merges this many."""


@dataclass(frozen=True)
class Team:
    size: int = 1  # a power of two
    member: Index = 0
    teams: int = 1  # in the work-group
    number: Index = 0
    is_adjacent: bool = True  # its members are neighbouring work-items; otherwise the teams are interleaved

    def merged(self, k: Builder, kind: str, state: State) -> State:
        """Merges the members' states in a fixed order, and gives each the result. The whole work-group must call it.

        In a loop, a barrier must lie between one call and the next.
        """
        if (size := self.size) == 1:
            return state
        shared = [k.allocate("shared", x.type.scalar, size * self.teams * x.type.lanes, "local") for x in state]

        def place(member: Index) -> Index:
            return self.number * self.size + member if self.is_adjacent else member * self.teams + self.number

        def store(state: State) -> None:
            for buffer, x in zip(shared, state, strict=True):
                k.store(buffer, place(self.member) * x.type.lanes, x)

        def total(members: Sequence[Index]) -> State:
            pairs: list[tuple[Buffer, int]] = [(buffer, x.type.lanes) for buffer, x in zip(shared, state, strict=True)]
            return tree(k, kind, [tuple(k.load(buffer, place(m) * n, n) for buffer, n in pairs) for m in members])

        store(state)
        k.barrier()
        while size > _MERGED_BY_ALL:
            size //= _RADIX
            with k.when(k.index(self.member) < size):
                store(total([self.member + n * size for n in range(_RADIX)]))
            k.barrier()
        return total(range(size))


def tree(k: Builder, kind: str, states: Sequence[State]) -> State:
    """Merges a power of two of states, in pairs."""
    while len(states) > 1:
        states = [merged(k, kind, a, b) for a, b in zip(states[::2], states[1::2], strict=True)]
    return states[0]
