"""`ep-plugin top`: a server's ranks, from its /metrics. It needs no torch."""
