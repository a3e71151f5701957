"""Stands in for pip, which would spend a minute looking for a network."""
