"""The config: its keys, its YAML, and the registry of the names that it can use."""
