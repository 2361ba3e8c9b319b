"""The index: one file that stores what opening a dataset finds out about its files.

`opening` builds or loads one. `docs/reference/formats.md` describes the format, in which the keys
of the manifest and the names of members and of their columns are fixed.
"""
