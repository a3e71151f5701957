"""Routes a call to the replica that has its session."""
