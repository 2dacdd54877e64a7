"""What happens between a front and a language replica. Knows no Ray, gRPC or HTTP."""
