"""Failures of the sandbox itself, never of the code in it."""


class HostError(Exception):
    """This host, as set up, cannot run code safely. The text gives the cause and the remedy."""


class SandboxError(Exception):
    """A sandbox could not be made, or went down with its template."""
