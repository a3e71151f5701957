"""Runs one program on many cases, and Python tests against a program in another sandbox."""
