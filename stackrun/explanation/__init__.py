"""Which columns a result depends on: Shapley values for each row, drivers, and permutation importance."""
