"""The AlphaFold2 network, a file for each part."""
