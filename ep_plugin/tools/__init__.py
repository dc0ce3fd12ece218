"""Workloads, ranks and the checker, behind the commands. Serving never imports this package."""
