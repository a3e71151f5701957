"""A large machine's server: a front that listens and counts, and shards with an engine each."""

import zlib


def shard_of(session_id: str, shards: int) -> int:
    """Any id has one shard, also one that comes from the store or another replica."""
    return zlib.crc32(session_id.encode()) % shards
