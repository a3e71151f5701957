"""How the engine is reached: gRPC, HTTP, authentication, metrics and settings."""
