"""Connects a watching command to the fleet's alerts, the snooze state, the history and the avatar.

The desktop is the `lantern` command at which agents' alerts are delivered.
"""

import contextlib
import socket
import threading
import time
import uuid
from collections.abc import Collection
from typing import Any

from lantern import preferences
from lantern.alerts.gate import GateReport, record_suppressed_changes
from lantern.avatar.state import AvatarState
from lantern.config import LanternConfig
from lantern.metrics.probes import run_probes
from lantern.monitor.fleet import GLOBAL_SNOOZE_KEY, snooze_hosts
from lantern.monitor.terminal import Terminal
from lantern.monitor.watchdog import REDIS_UNAVAILABLE_CAUSE, MonitoringOutage
from lantern.notifications import history
from lantern.speaker import deliver_message
from neuron_core import SynapseError, UsageError
from synapse_workers import Client, RedisUnavailable, Workflow

# The subscription to the agents' alerts expires this long after the command last renews it.
_SUBSCRIPTION_TTL_SECONDS = 30
_REDIS_TIMEOUT_SECONDS = 3
_AVATAR_HISTORY_LIMIT = 100


class Desktop:
    """Handles the watch loop's reports, the watchdog's polls and the avatar's snooze button.

    Attributes:
        avatar: The avatar's view, which is maintained even if no window is open.
    """

    def __init__(
        self, client: Client, workflow: Workflow, config: LanternConfig, worker_name: str, terminal: Terminal
    ):
        """Load the saved snooze and the history.

        Args:
            client: A client that fails at once if Redis is unavailable, because the user waits for it.
            workflow: Lantern's workflow.
            config: The command's settings.
            worker_name: The host name of the command's own worker.
            terminal: The output for the watchdog's messages.
        """
        self._client, self._workflow, self._config = client, workflow, config
        self._worker_name, self._terminal = worker_name, terminal
        self.avatar = AvatarState(socket.gethostname(), muted=config.mute, tick_interval_seconds=config.every)
        self._snoozed_until = preferences.load_preference(GLOBAL_SNOOZE_KEY, 0.0)
        self._outage: MonitoringOutage | None = None
        self._is_outage_announced = False
        self._subscription_lock = threading.Lock()
        self.refresh_history()

    def subscribe_to_alerts(self) -> None:
        """Route the agents' messages to this desktop, by sharing fields with their ticks' input.

        The fields include the global snooze, which therefore reaches hosts that join later.
        """
        with self._subscription_lock, contextlib.suppress(RedisUnavailable):
            shared_input = self._config.to_run_input("hold", "remind", "mute") | {
                "desktop": self._worker_name
            }
            self._client.share(
                self._workflow,
                shared_input | {GLOBAL_SNOOZE_KEY: self._snoozed_until},
                _SUBSCRIPTION_TTL_SECONDS,
            )

    def snooze_all_hosts(self, seconds: float) -> float:
        """Snooze this machine and every joined host for `seconds`, or wake them if it is 0.

        Returns:
            The Unix time at which the snooze ends, or 0.

        Raises:
            SynapseError: If there is a monitoring outage, Redis does not respond, or the snooze fails.
        """
        if self._outage:
            raise SynapseError(f"{self._outage.cause}.")
        # The timeout keeps a newly hung Redis from blocking the button until the socket times out.
        results = run_probes({"snooze": lambda: self._client.hosts(self._workflow)}, _REDIS_TIMEOUT_SECONDS)
        joined_hosts = results["snooze"]
        if isinstance(joined_hosts, Exception):
            raise SynapseError(f"{REDIS_UNAVAILABLE_CAUSE}.")
        hosts = [self._worker_name, *joined_hosts]
        until = snooze_hosts(self._client, self._workflow, self._worker_name, hosts, seconds, is_global=True)
        self.handle_global_snooze(until)
        return until

    def handle_global_snooze(self, until: float) -> None:
        """Save, share and display a global snooze from any machine. `until` is its end, or 0 to wake."""
        if until != self._snoozed_until:
            self._snoozed_until = until
            preferences.save_preference(GLOBAL_SNOOZE_KEY, until)
            self.subscribe_to_alerts()
            self.avatar.set_snoozed_until(until)

    def handle_report(self, run_id: str, report: GateReport) -> None:
        """Record the suppressed changes in the `report` of the run `run_id`, and update the avatar."""
        record_suppressed_changes(run_id, report)
        self.avatar.apply_report(report)
        if report.news or report.suppressed_changes:
            self.refresh_history()

    def refresh_history(self) -> None:
        """Load the recent messages into the avatar's view, if the history is readable."""
        with contextlib.suppress(UsageError):
            self.avatar.update_view(
                history=[entry.model_dump() for entry in history.read_recent_entries(_AVATAR_HISTORY_LIMIT)]
            )

    def handle_watchdog_poll(self, hosts: Collection[str] | None, outage: MonitoringOutage | None) -> None:
        """Renew the subscription, and announce the start or the end of an outage unless it is snoozed.

        Args:
            hosts: The joined hosts, or None if Redis did not respond.
            outage: The current outage, or None if readings arrive.
        """
        has_changed, self._outage = bool(outage) != bool(self._outage), outage
        self.avatar.update_view(blind=outage and outage.model_dump())
        if hosts is not None:
            self.avatar.set_hosts(hosts)
            # A timeout of 0 does not wait, so a hung Redis cannot delay the watchdog's next poll.
            run_probes({"request": self.subscribe_to_alerts}, 0)
        if time.time() < self._snoozed_until:
            if has_changed:
                history.record_message(uuid.uuid4().hex, _build_outage_message(outage), snoozed=True)
                self.refresh_history()
        elif bool(outage) != self._is_outage_announced:
            self._is_outage_announced = bool(outage)
            message = _build_outage_message(outage)
            self._terminal.print_watchdog_message(message)
            self._terminal.print_warnings(
                deliver_message(uuid.uuid4().hex, message, mute=self._config.mute)["problems"]
            )
            self.refresh_history()


def _build_outage_message(outage: MonitoringOutage | None) -> dict[str, Any]:
    return {
        "text": f"I cannot keep watch, because {outage.cause}." if outage else "I am keeping watch again.",
        "details": [outage.detail] if outage else [],
        "source": "watchdog",
        "machine": socket.gethostname(),
        "verdict": "alert" if outage else "recovered",
        "decided_at": time.time(),
        "news": [],
    }
