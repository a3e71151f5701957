"""Who may call: shared by the gRPC server, the HTTP endpoint and MCP over HTTP."""
