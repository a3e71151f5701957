"""Turns what a call did into its response."""
