"""The desktop window: a loopback HTTP server in the `lantern` command, its page, and a client for it."""
