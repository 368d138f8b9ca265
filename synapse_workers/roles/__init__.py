"""Role handlers: the code that does the work of each kind of role.

A handler runs against the protocols in `context.py`, so this package does not depend on the runtime, the
ledger or Celery. What a kind accepts and produces is declared in `synapse_workers.workflow.role_specs`.
`factory.create_handler` selects the handler of a role.
"""

from synapse_workers.roles.base import RoleHandler

__all__ = ["RoleHandler"]
