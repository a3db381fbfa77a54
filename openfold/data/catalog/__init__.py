"""Which chains of a data set train, and where their files are."""
