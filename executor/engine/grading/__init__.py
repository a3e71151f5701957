"""Grades one program on many cases."""
