"""Where sessions and snapshots are kept: a folder, or a bucket that replicas share."""
