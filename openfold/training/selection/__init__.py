"""Which weights of a run are its best, and what the run says of them."""
