"""The loaders: epochs, ranks, devices and state."""
