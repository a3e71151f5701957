"""The name that a caller's file gets in a workspace."""

import unicodedata


def as_typed(path: str) -> str:
    """As a model will type it: a Mac stores accents apart, and Windows puts `\\` after folders."""
    return unicodedata.normalize("NFC", path).replace("\\", "/")
