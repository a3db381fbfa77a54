"""`openfold doctor --full`: training, memory and speed on this machine's best device."""
