"""Adapters for agent frameworks, built on the client. Each needs the extra of its own name."""
