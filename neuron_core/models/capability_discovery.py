"""Reads a model's context size and tool support from a server's metadata endpoints.

Any endpoint may be missing or return unexpected JSON, so these functions accept any value.
"""

from typing import Any

from neuron_core.models.base import Capabilities


def get_nested(document: Any, *path: str) -> Any:
    """Return the value at the keys `path` in the JSON `document`, or None if there is none."""
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def pick_context_size(*candidates: Any) -> int | None:
    """Return the first of `candidates` that is a positive integer, or None."""
    return next((size for size in candidates if type(size) is int and size > 0), None)


def find_model_entry(model_list: Any, field: str, name: str) -> Any:
    """Return the entry of `model_list` whose `field` is `name`, or None.

    Case is ignored, and so is the ":latest" that Ollama appends to a name without a tag.
    """
    accepted_names = (name.lower(), f"{name.lower()}:latest")
    entries = model_list if isinstance(model_list, list) else []
    return next((entry for entry in entries if str(get_nested(entry, field)).lower() in accepted_names), None)


def parse_ollama_capabilities(model_name: str, running_models: Any, installed_models: Any) -> Capabilities:
    """Return the capabilities of an Ollama model.

    Args:
        model_name: The model's name on the server.
        running_models: The JSON of /api/ps. Only it has the context size in use, and not the trained maximum.
        installed_models: The JSON of /api/tags, which says whether the model supports tools.
    """
    features = get_nested(
        find_model_entry(get_nested(installed_models, "models"), "name", model_name), "capabilities"
    )
    return Capabilities(
        pick_context_size(
            get_nested(
                find_model_entry(get_nested(running_models, "models"), "name", model_name), "context_length"
            )
        ),
        "tools" in features if isinstance(features, list) else True,
    )
