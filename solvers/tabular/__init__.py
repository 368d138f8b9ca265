"""Streaming readers for input files and rulebook tables: CSV, .xlsx, JSON Lines and JSON arrays.

This package never imports Z3.
"""

from solvers.tabular.reader import read_records
from solvers.tabular.record import InputRecord

__all__ = ["InputRecord", "read_records"]
