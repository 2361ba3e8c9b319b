"""Sources for text files: CSV, JSON Lines and plain lines."""
