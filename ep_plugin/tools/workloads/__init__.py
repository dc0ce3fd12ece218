"""The models, routings and tokens that the commands run."""
