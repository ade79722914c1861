"""stackrun's neural network."""
