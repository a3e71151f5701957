"""The asyncio client and tool: the source from which `executor.client.sync` is generated."""
