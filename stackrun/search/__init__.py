"""The plan of a run, and the searches that add models to it: `auto` and tuning."""
