"""Utilities that every layer uses: errors, settings, memory, progress, stats and threads."""
