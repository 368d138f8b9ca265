"""Reads this machine's system metrics. Nothing in this package runs or inspects a workflow."""
