"""What runs each language."""
