"""Code that a release offered and the package no longer uses. It still works."""
