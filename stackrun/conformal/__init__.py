"""A prediction interval, or a set of labels, for each row."""
