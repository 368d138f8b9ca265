"""Conversion to and from data formats: plain JSON values, lossless decimals, and TOML."""
