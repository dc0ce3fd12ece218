"""`ep-plugin bench`: times the transports, the experts and the metrics."""
