"""The search for better settings, and the evidence that a candidate is better."""
