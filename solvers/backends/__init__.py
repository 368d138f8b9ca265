"""The registry of solver backends: four built-in ones, and plugins from `synapse.backends` entry points.

Loading a built-in backend does not import its solver library.
"""

from collections.abc import Iterator
from importlib import metadata

from neuron_core.error_text import format_suggestion
from neuron_core.errors import UsageError
from solvers.backends.base import Backend
from solvers.backends.minizinc import MiniZincBackend
from solvers.backends.prolog import PrologBackend
from solvers.backends.sympy import SympyBackend
from solvers.backends.z3 import Z3Backend

__all__ = ["Backend", "MiniZincBackend", "PrologBackend", "SympyBackend", "Z3Backend", "load_backend"]

BUILT_IN_BACKENDS: tuple[type[Backend], ...] = (Z3Backend, SympyBackend, MiniZincBackend, PrologBackend)
_ENTRY_POINT_GROUP = "synapse.backends"


def list_backend_names() -> list[str]:
    """Return the names of the built-in backends and then of the plugins, without importing any plugin."""
    plugin_names = sorted(metadata.entry_points(group=_ENTRY_POINT_GROUP).names)
    return list(dict.fromkeys([*(backend.name for backend in BUILT_IN_BACKENDS), *plugin_names]))


def is_known_backend(name: str) -> bool:
    """Return whether `name` is the name of a backend, or the language of a built-in one."""
    return (
        any(name in (backend.name, backend.language) for backend in BUILT_IN_BACKENDS)
        or name in list_backend_names()
    )


def load_backend(name: str) -> Backend:
    """Create the backend called `name`, or the built-in backend whose language is `name`.

    Raises:
        UsageError: No such backend exists, or its plugin cannot be loaded or is not a `Backend`.
    """
    for backend_class in BUILT_IN_BACKENDS:
        if name in (backend_class.name, backend_class.language):
            return backend_class()
    for entry_point in metadata.entry_points(group=_ENTRY_POINT_GROUP, name=name):
        description = f'The solver backend "{name}" ({entry_point.value})'
        try:
            backend = entry_point.load()()
        except Exception as error:
            raise UsageError(f"{description} could not be loaded: {type(error).__name__}: {error}") from error
        if not isinstance(backend, Backend):
            raise UsageError(
                f"{description} must be a subclass of solvers.Backend, but created an instance of "
                f"{type(backend).__name__}."
            )
        return backend
    hint = (
        format_suggestion(name, list_backend_names()) or f" Choose one of {', '.join(list_backend_names())}."
    )
    raise UsageError(f'There is no solver backend "{name}".{hint}')


def iter_backends() -> Iterator[Backend]:
    """Yield an instance of every backend, built-in ones first.

    A plugin that cannot be loaded is skipped. `load_backend` reports its error when it is requested by name.
    """
    yield from (backend_class() for backend_class in BUILT_IN_BACKENDS)
    for name in list_backend_names()[len(BUILT_IN_BACKENDS) :]:
        try:
            yield load_backend(name)
        except UsageError:
            continue


def get_language_backend(language: str | Backend) -> Backend:
    """Return the backend whose attributes, such as `guide` and `write_equations`, describe a language.

    Args:
        language: A language name, or a backend.

    Returns:
        `language` itself if it is a backend with a `guide`. Otherwise the first backend with a `guide` that
        accepts the language, or else a base `Backend` that has only `language` set.
    """
    if not isinstance(language, str):
        return (
            language
            if getattr(language, "guide", "")
            else get_language_backend(getattr(language, "language", ""))
        )
    if guided_backend := next(
        (backend for backend in iter_backends() if backend.guide and backend.accepts_language(language)), None
    ):
        return guided_backend
    generic_backend = Backend()
    generic_backend.language = language
    return generic_backend
