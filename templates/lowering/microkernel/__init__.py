"""The innermost loops of a matrix product, for any schedule that has one.

    for each step of the depth: sums[row][vector] += left(row, step) * right(vector, step)

The caller gives `left` and `right` as functions, so its operands may be inputs, packed panels or scratch.
"""
