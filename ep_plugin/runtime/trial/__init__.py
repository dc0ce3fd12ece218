"""The choice between the plugin's experts and the engine's, by measuring both at load."""
