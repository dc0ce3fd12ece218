"""From a rank's counters to the text that Prometheus scrapes."""
