"""One folder for each serving engine. Nothing outside it imports that engine."""
