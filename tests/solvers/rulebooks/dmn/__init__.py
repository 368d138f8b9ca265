"""Tests of DMN models as rulebooks."""
