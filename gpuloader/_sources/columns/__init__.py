"""From a dataset's column arguments, and its files' schemas, to what is read."""
