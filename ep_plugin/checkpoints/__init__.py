"""Readers of checkpoint files. They know no engine."""
