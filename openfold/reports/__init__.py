"""What a person reads: structure files, scores, plots and self-contained HTML pages."""
