"""Flash attention with a pair bias, in Triton. Only `kernels` imports Triton itself."""
