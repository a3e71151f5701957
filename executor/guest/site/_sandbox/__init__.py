"""What `sitecustomize` does to libraries. Each module is loaded only with its library."""
