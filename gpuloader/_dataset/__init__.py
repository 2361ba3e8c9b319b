"""`Dataset`, and how its arguments become a reader."""
