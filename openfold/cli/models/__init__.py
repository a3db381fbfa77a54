"""The commands that train and predict."""
