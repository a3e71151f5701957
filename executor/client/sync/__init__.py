"""The blocking client and tool. All but runtime.py is generated from `executor.client.aio`."""
