"""Read files, frames and records as tables, and load the `Dataset` that a config specifies."""
