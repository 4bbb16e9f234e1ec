"""Contractions of narrow integers, whose sums are exact in int32."""
