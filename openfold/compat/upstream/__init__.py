"""Adapters that give our code upstream OpenFold's names and arguments."""
