"""Named bearer tokens."""

import hashlib
import hmac
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

MIN_LENGTH = 16
# What an HTTP header and gRPC metadata both carry unchanged.
_VISIBLE_ASCII = re.compile(r"[!-~]+")


class Tokens:
    """The tokens that a listener accepts. False when there are none."""

    def __init__(self) -> None:
        # Digests have one length, so comparing them reveals no token's length.
        self._owners: dict[bytes, str] = {}

    @classmethod
    def load(cls, text: str = "", file: Path | None = None) -> Self:
        """Reads `name:token` entries, separated by newlines or commas, from both sources.

        A name may have several tokens, for rotation. Lines that start with `#` are comments.
        A ValueError gives the place of a bad entry but none of its text, which may be secret.
        """
        tokens = cls()
        entries = list(_entries(text, "EXECUTOR_TOKENS"))
        if text.strip() and not entries:
            raise ValueError("EXECUTOR_TOKENS is set but holds no tokens: write name:token")
        if file is not None:
            entries += _file_entries(file)
        for place, entry in entries:
            tokens._add(place, entry)
        return tokens

    def __bool__(self) -> bool:
        return bool(self._owners)

    def owner(self, authorization_header: str | None) -> str | None:
        """The name whose token is in a `Bearer` header, or None."""
        scheme, _, token = (authorization_header or "").strip().partition(" ")
        if scheme.lower() != "bearer":
            return None
        offered = _digest(token.strip())
        found = None
        for digest, name in self._owners.items():  # No early exit: the time is the same for all.
            if hmac.compare_digest(digest, offered):
                found = name
        return found

    def _add(self, place: str, entry: str) -> None:
        name, colon, token = (part.strip() for part in entry.partition(":"))
        if not (name and colon):
            raise ValueError(f"{place}: write each entry as name:token")
        if len(token) < MIN_LENGTH:
            raise ValueError(
                f"{place}: a token needs at least {MIN_LENGTH} characters "
                "(make one with `openssl rand -hex 32`)"
            )
        if not _VISIBLE_ASCII.fullmatch(token):
            raise ValueError(
                f"{place}: a token is ASCII with no spaces, and a comment needs a line of its own"
            )
        if self._owners.setdefault(_digest(token), name) != name:
            raise ValueError(f"{place}: this token already belongs to another name")


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


def _entries(text: str, source: str) -> Iterator[tuple[str, str]]:
    """Pairs of a place, for error messages, and the entry there."""
    for number, line in enumerate(text.removeprefix("\ufeff").splitlines(), start=1):
        if not line.lstrip().startswith("#"):
            for entry in filter(str.strip, line.split(",")):
                yield f"{source}, line {number}", entry


def _file_entries(file: Path) -> list[tuple[str, str]]:
    try:
        text = file.read_text(encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot read the tokens file {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"the tokens file {file} is not UTF-8 text") from None
    # An empty file must not quietly turn authentication off.
    if entries := list(_entries(text, str(file))):
        return entries
    raise ValueError(f"the tokens file {file} holds no tokens: write one name:token a line")
