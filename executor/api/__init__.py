"""What the clients and the server agree on, beside the proto."""
