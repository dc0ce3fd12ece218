"""Tells a late rank from a lost one. The monitor process imports this package, and never torch."""
