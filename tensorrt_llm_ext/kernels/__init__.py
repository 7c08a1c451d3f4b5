"""Triton kernels. Triton is optional, so these modules are imported only where a GPU is about to be used."""
