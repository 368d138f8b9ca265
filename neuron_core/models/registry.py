"""Resolves a model spec, "PROVIDER:NAME", to a `Model`.

A provider is a class that is either built in or registered in the entry point group "synapse.providers".
"""

import functools
import pkgutil
from collections.abc import Callable
lazy from importlib.metadata import entry_points

from neuron_core.error_text import format_suggestion
from neuron_core.errors import UsageError
from neuron_core.models.base import Model, Traits

# Import paths, so that a provider is imported only when it is used.
BUILT_IN_PROVIDERS = {
    "openai": "neuron_core.models.openai:OpenAIModel",
    "anthropic": "neuron_core.models.anthropic:AnthropicModel",
    "gemini": "neuron_core.models.gemini:GeminiModel",
    "ollama": "neuron_core.models.ollama:OllamaModel",
    "compatible": "neuron_core.models.compatible:CompatibleModel",
}


def load_model(
    spec: str, base_url: str | None = None, api_key: str | None = None, *, timeout_seconds: float = 600
) -> Model:
    """Create a model. No server is contacted until its first call.

    Args:
        spec: "PROVIDER:NAME", such as "ollama:qwen2.5:7b".
        base_url: The server's URL. By default it comes from the provider's own environment variable.
        api_key: The API key. By default it comes from the provider's own environment variable.
        timeout_seconds: The time limit of one attempt.

    Raises:
        UsageError: `spec` is invalid, or the provider cannot be loaded or lacks its SDK, URL or key.
    """
    provider, _, name = (part.strip() for part in spec.partition(":"))
    if spec_error := find_model_spec_error(f"{provider.lower()}:{name}" if ":" in spec else spec):
        raise UsageError(f"Model {spec_error}.")
    return _load_provider(provider.lower())(
        name, base_url=base_url, api_key=api_key, timeout_seconds=timeout_seconds
    )


def find_model_spec_error(spec: str) -> str | None:
    """Return a clause that says why `spec` is invalid, or None if it is valid. No provider is imported."""
    provider, _, name = spec.partition(":")
    if _get_class_reference(provider):
        return None if name else f'"{spec}" names no model. Write PROVIDER:NAME, as in "{provider}:NAME"'
    provider_names = [*BUILT_IN_PROVIDERS, *_get_plugin_providers()]
    suggestion = format_suggestion(provider, provider_names)
    return (
        f'"{spec}" is not PROVIDER:NAME, such as "ollama:qwen2.5:7b".{suggestion} '
        f"The providers are {', '.join(provider_names)}"
    )


def get_traits(spec: str) -> Traits:
    """Return the traits of the provider in `spec`, or the defaults if it is unknown.

    Looking them up by name also works for a model that is wrapped, as by `RetryingModel`.
    """
    provider = spec.partition(":")[0]
    return (
        getattr(_load_provider(provider), "traits", Traits()) if _get_class_reference(provider) else Traits()
    )


def _get_class_reference(provider: str) -> str | None:
    return BUILT_IN_PROVIDERS.get(provider) or _get_plugin_providers().get(provider)


@functools.cache
def _get_plugin_providers() -> dict[str, str]:
    return {
        entry_point.name.lower(): entry_point.value for entry_point in entry_points(group="synapse.providers")
    }


def _load_provider(provider: str) -> Callable[..., Model]:
    reference = _get_class_reference(provider) or ""
    try:
        provider_class: Callable[..., Model] = pkgutil.resolve_name(reference)
    except Exception as error:
        raise UsageError(
            f'The provider "{provider}" ({reference}) cannot be loaded: {type(error).__name__}: {error}. '
            "Fix or reinstall its package."
        ) from error
    return provider_class
