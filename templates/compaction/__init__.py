"""The positions of true elements, in three steps: count each chunk, scan the counts, write."""
