"""The kernel IR: its grammar, a builder, a validator and a printer."""
