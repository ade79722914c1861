"""Predict new rows with a stored run."""
