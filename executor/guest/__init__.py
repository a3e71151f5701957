"""What runs inside the jail, where it is mounted as the package `_executor`.

It imports nothing else of the executor, and its imports of itself are relative.
"""
