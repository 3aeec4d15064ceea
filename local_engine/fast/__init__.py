"""The forward pass on int8 weights, in vector kernels that Numba compiles for this processor.

A row's result never depends on the rows beside it, nor on the thread that computes it: each sum
has one fixed order, no two rows share a scale, and the compiler may not rearrange arithmetic.
"""
