"""From files on disk to batches: readers, catalog, cache, transforms and loaders."""
