"""From the files of many programs to one gemmi structure."""
