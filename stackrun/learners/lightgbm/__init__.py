"""lightgbm."""
