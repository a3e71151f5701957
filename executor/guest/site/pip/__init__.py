"""Stands in for pip: it asks the server for packages, and unpacks uploaded wheels itself."""
