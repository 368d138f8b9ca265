"""Lantern, a host health monitor with spoken alerts, built only on Synapse's public API.

Each tick is one run of the workflow in lantern.toml: six collectors, an aggregator, a policy gate, a notifier
that phrases the alert, and a speaker that delivers it.

Stored runs pin the `call`, `evaluator` and `fallback` paths in lantern.toml. The functions that they name, in
`collectors`, `speaker` and `alerts`, must therefore keep their modules and names.
"""

from pathlib import Path

WORKFLOW = Path(__file__).with_name("lantern.toml")

__all__ = ["WORKFLOW"]
