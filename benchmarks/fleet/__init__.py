"""Benchmarks of workers and Redis, mostly on Lantern's ten-step workflow shape with no-op roles."""
