"""What the server and a sandbox say to each other. Both sides import it."""
