"""The three roles as Ray Serve deployments. Nothing outside this package imports Ray."""
