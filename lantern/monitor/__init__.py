"""The long-running side of the `lantern` command: the watch loop, its watchdog, and the fleet's agents."""
