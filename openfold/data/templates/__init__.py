"""From template hits and structure files to template coordinates on a query."""
