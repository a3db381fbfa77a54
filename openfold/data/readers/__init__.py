"""One reader for each file format. They detect formats by content and load no torch."""
