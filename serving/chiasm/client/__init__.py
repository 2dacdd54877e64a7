"""The Python interface: prompts as plain values, and clients that send them over gRPC."""
