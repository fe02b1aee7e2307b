"""The CPU kernel layer: vectors, pointers, threads and the cache of compiled kernels."""
