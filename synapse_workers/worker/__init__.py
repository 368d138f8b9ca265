"""The worker process: the Celery app and its lanes, the heartbeat, beat, the watchdog and the supervisor."""
