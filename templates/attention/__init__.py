"""Attention: two products with a softmax between them, whose scores never exist in full."""
