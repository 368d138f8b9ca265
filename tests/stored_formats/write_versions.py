"""Prints the version hash and the stored JSON of each file in workflows/. Run it with a release's Python:

python tests/stored_formats/write_versions.py > tests/stored_formats/versions/COMMIT.json
"""

import json
from pathlib import Path

from synapse_workers import load_workflow

WORKFLOWS_DIRECTORY = Path(__file__).with_name("workflows")

if __name__ == "__main__":
    workflows = {path.name: load_workflow(path) for path in sorted(WORKFLOWS_DIRECTORY.glob("*.toml"))}
    versions = {
        name: {"version": workflow.version, "stored": workflow.stored_json}
        for name, workflow in workflows.items()
    }
    print(json.dumps(versions, indent=2))
