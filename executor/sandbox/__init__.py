"""The host side of the jail: nsjail, limits, workspaces and spares."""
