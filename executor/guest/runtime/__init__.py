"""The worker: it serves the server's messages once it is sealed."""
