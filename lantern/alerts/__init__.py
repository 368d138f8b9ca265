"""Alert evaluation: threshold comparison, the alert state machine, and the text of alert messages."""
