"""The service's own API: each RPC as a route, signed links, and the document of both."""
