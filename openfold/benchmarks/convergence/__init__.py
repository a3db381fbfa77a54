"""Steps and seconds to a given accuracy, for each recipe."""
