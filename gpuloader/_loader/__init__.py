"""The loaders, which turn a plan into batches and keep track of epochs, ranks and devices."""
