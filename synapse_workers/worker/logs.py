"""Configures a worker's logging as JSON Lines, with secrets redacted."""

import json
import logging
from typing import Any

from synapse_workers.redaction import redact_secrets


class _JsonLinesFormatter(logging.Formatter):
    """Formats a record as one JSON object, including any `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": round(record.created, 3), "level": record.levelname.lower(), "logger": record.name}
        entry["message"] = redact_secrets(record.getMessage())
        if record.exc_info:
            entry["traceback"] = redact_secrets(self.formatException(record.exc_info))
        return json.dumps(entry | getattr(record, "fields", {}))


def configure_logging(loglevel: int | str | None = None, logfile: str | None = None, **_: Any) -> None:
    """Replace the root logger's handlers. The parameter names are those of Celery's `setup_logging` signal.

    Args:
        loglevel: The minimum level; INFO by default.
        logfile: The file to append to; standard error by default.
    """
    handler = logging.FileHandler(logfile) if logfile else logging.StreamHandler()
    handler.setFormatter(_JsonLinesFormatter())
    logging.basicConfig(handlers=[handler], level=loglevel or logging.INFO, force=True)
    # At INFO, these loggers would add lines to the single line that each step logs.
    for name in ("celery.app.trace", "celery.worker.strategy", "celery.pool", "httpx2"):
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.getLogger().level))
