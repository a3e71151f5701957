"""The proxy through which code reaches listed hosts. It runs in a process of its own."""
