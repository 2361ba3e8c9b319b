"""Choosing the columns to read and their types, from a dataset's arguments and its schemas."""
