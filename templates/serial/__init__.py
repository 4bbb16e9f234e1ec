"""Operators that go through one axis in order, so that every schedule gives the same bits: cumsum and scatter."""
