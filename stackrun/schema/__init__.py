"""Column types and parsers: infer a `Schema` from a training `Table`, and convert tables to model rows with it."""
