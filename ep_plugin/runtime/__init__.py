"""What a load builds, whatever the engine. Only the modules that run a layer import torch."""
