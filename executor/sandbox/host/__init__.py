"""What is settled once, at start: the machine, the jail's mounts and policies, the users."""
