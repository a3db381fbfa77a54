"""The primitive ops' fast back end for any device, in plain torch."""
