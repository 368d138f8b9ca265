"""Restores the default signal handlers in the processes that a role forks.

They would otherwise inherit Celery's handlers, which only set a flag, and so would ignore `terminate()`.
"""

import functools
import os
import signal

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)


@functools.cache
def restore_signals_after_fork() -> None:
    """Register the fork hooks. Further calls do nothing."""

    def unblock_signals() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def restore_default_handlers() -> None:
        signal.set_wakeup_fd(-1)
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)
        unblock_signals()

    # The signals are blocked during the fork, so that none reaches the child before its handlers are reset.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS),
        after_in_parent=unblock_signals,
        after_in_child=restore_default_handlers,
    )
