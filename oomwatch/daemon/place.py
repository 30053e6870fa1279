"""Where this daemon runs, and the address by which others reach it."""

import os
import socket
from contextlib import suppress
from dataclasses import replace

from oomwatch.daemon.settings import Settings
from oomwatch.fleet.workload import workload_in_name
from oomwatch.records.errors import UserError
from oomwatch.records.origin import Origin
from oomwatch.report.links import POD_URL, filled_url


class Place:
    """What the settings say wins. The pod's object gives the rest, once it has been read. Any thread may ask."""

    def __init__(self, settings: Settings, port: int = 0) -> None:
        """`port` is the one that the daemon really listens on, if any."""
        host, pod, namespace = socket.gethostname(), settings.pod, settings.namespace
        self.pod = None
        if settings.kubernetes_container or os.environ.get("KUBERNETES_SERVICE_HOST"):
            # Outside a pod, these modules would only take memory.
            from oomwatch.sources.kubernetes import WatchedPod
            from oomwatch.sources.kubernetes.api import own_namespace
        if settings.kubernetes_container:
            pod, namespace = pod or host, namespace or own_namespace()
            self.pod = WatchedPod(namespace, pod, settings.kubernetes_container)
        elif os.environ.get("KUBERNETES_SERVICE_HOST"):
            # A pod on the node's network has the node's name as its host name.
            pod = pod or (None if host == settings.node else host)
            with suppress(UserError):
                namespace = namespace or own_namespace()
        self._given = Origin(host, namespace, pod, settings.node, settings.workload)
        self._template, self._address, self._port = settings.public_url or POD_URL, settings.pod_ip, port

    def origin(self) -> Origin:
        if self.pod and (view := self.pod.shared.view):
            return self._given.completed(Origin(node=view.node, workload=view.workload))
        if self._given.workload or (self.pod and self.pod.shared.pod_problem is None):
            return self._given
        return replace(self._given, workload=workload_in_name(self._given.pod))

    def public_url(self) -> str | None:
        """None while a value that it needs is unknown."""
        view = self.pod.shared.view if self.pod else None
        return filled_url(self._template, self.origin(), self._address or (view.address if view else None), self._port)
