"""What differs between devices: memory, kernels and graph capture."""
