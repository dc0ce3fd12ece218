"""Starts a command's ranks, and watches them."""
