"""The gRPC and OpenAI-compatible fronts: translation only, over one `ChatService`."""
