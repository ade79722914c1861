"""The flat list of fits: its scheduler, backends and cache."""
