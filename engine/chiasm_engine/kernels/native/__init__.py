"""The native CPU kernels: C in `src/`, built once for each vector instruction set."""
