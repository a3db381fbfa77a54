"""Kernels that give wrong numbers."""

from openfold.ops.portable import attention_core


def spoil(monkeypatch, name, index, factor):
    """Make one result of a function of the portable attention wrong."""
    right = getattr(attention_core, name)

    def wrong(*args):
        results = right(*args)
        if index is None:
            return results * factor
        filled = [*args[-2], args[-1]][index]  # out, d_q, d_k, d_v, d_bias
        return None if filled is None else filled.mul_(factor)

    monkeypatch.setattr(attention_core, name, wrong)
