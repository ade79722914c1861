"""The `compare` command: rank runs, compute paired differences, and list what changed."""
