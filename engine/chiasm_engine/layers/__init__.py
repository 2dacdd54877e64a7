"""The building blocks that families share, written once over the kernel seam."""
