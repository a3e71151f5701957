"""What holds a sandbox to its limits and measures it: cgroups, or the watchdog."""
