"""Times one rank's experts, on random weights."""
