"""The vision half as a service: decoding, chunk batching and the embedding cache."""
