"""Workflow definitions: their model, loader and validation, and the pure logic of a step."""
