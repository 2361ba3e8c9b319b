"""Finding files and reading their bytes, in any format and on any file system."""
