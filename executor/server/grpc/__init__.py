"""Translates gRPC to the service."""
