"""Reads and checks profile files, and selects one for a load."""
