"""Workloads and clients for measuring any OpenAI-compatible server, or Chiasm over gRPC."""
