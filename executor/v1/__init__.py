"""The API: stubs generated from proto/ by `make stubs`."""
