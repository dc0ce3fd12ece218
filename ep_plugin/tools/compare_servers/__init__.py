"""`ep-plugin compare-servers`: whether two running servers give a text the same probabilities."""
