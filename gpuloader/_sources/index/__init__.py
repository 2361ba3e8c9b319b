"""What opening finds out about files, kept in one file. `docs/formats.md` describes it."""
