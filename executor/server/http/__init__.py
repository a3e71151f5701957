"""Translates HTTP to the service."""
