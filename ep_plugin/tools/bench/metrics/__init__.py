"""What the metrics cost, and how true they are."""
