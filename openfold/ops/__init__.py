"""The primitive ops and their back ends; precision, tile sizes and the execution policy."""
