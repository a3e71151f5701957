"""The MCP server behind `executor mcp`."""
