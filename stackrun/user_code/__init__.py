"""Import, hash, store and load the user's functions and classes."""
