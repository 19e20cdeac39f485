"""Compiled loops over arrays and scalars, without bounds checks.

Kernels are serial, since numba's ``parallel=True`` changes torch's thread count and crashes forked
processes. Those that end in ``part, n_parts`` process one partition of a ``parallel_for``.

The caller allocates all outputs and scratch buffers. No kernel returns an array: numba calls Python
to box it, which turns Ctrl-C into a SystemError. Indices are cast to uint64 in hot loops to skip
the check for negative indices. "Aligned" means from ``allocate_aligned``.
"""
