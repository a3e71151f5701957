"""What lasts from call to call."""
