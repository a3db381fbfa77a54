"""Several ranks holding one sample: their group, a tensor spread over it, and what runs on that."""
