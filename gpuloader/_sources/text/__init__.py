"""CSV, JSON Lines and plain lines."""
