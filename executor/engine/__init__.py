"""Executions, sessions and admission, in terms of the API's own messages."""
