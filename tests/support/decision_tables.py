"""Builds rulebooks with one decision table, `result`, from the rows of its CSV file."""

import asyncio
import csv
import io

from solvers import Rulebook
from solvers.rulebooks.loader import load_rules

AGE, TIER = '{ type = "integer", minimum = 0 }', '{ enum = ["gold", "silver", "basic"] }'


def load_table(rows, hit_policy="unique", *, keys="", header="", delimiter=",", **facts):
    """Return the rules of a rulebook whose table has these `rows`, the first of which names the columns.

    Args:
        rows: The cells of each row.
        hit_policy: The table's hit policy.
        keys: More TOML keys of the table.
        header: More top-level TOML keys. The default for `decides` is the table.
        delimiter: The delimiter of the CSV file.
        **facts: The TOML schema of each fact.
    """
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    lines = [header, "" if "decides" in header else 'decides = ["result"]', "[facts]"]
    lines += [f"{name} = {schema}" for name, schema in facts.items()]
    lines += ["[decision_tables.result]", 'file = "table.csv"', f'hit_policy = "{hit_policy}"', keys]
    return load_rules(
        "rules.toml", {"rules.toml": "\n".join(lines), "table.csv": text.getvalue()}.__getitem__
    )


def decide_table(rules, claim=None, **facts):
    """Return the decision of `rules` on `facts`."""
    return asyncio.run(Rulebook(rules).decide(facts=facts, claim=claim))
