"""A provider-neutral interface to language models, with adapters for five providers.

`load_model` returns a `Model` for a name such as "ollama:qwen2.5:7b". A provider's SDK is imported at the
model's first call.
"""

from neuron_core.models.base import (
    AssistantMessage,
    Capabilities,
    ChatRequest,
    Message,
    Model,
    ModelError,
    ModelReply,
    ToolCall,
    ToolMessage,
    ToolSpec,
    Traits,
    Usage,
    UserMessage,
)
from neuron_core.models.registry import load_model
from neuron_core.models.retry import RetryingModel

__all__ = [
    "AssistantMessage",
    "Capabilities",
    "ChatRequest",
    "Message",
    "Model",
    "ModelError",
    "ModelReply",
    "RetryingModel",
    "ToolCall",
    "ToolMessage",
    "ToolSpec",
    "Traits",
    "Usage",
    "UserMessage",
    "load_model",
]
