"""Python, as a notebook's cell and as a script."""
