"""`stackrun score`: a stored run's scores, drift and overlap with its training rows, on new data."""
