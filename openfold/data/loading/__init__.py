"""Which sample each step gets, and the worker processes that build it."""
