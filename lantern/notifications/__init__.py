"""The channels through which `lantern.speaker` delivers a message, and the records of its deliveries."""
