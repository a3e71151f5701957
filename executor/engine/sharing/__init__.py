"""How the scheduler divides the machine between tenants."""
