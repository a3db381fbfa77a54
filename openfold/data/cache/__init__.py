"""Parsed structures, alignments and templates, kept on disk between uses."""
