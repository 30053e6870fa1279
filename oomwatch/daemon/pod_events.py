"""Each verdict as a Kubernetes Event on vLLM's pod."""

import time
from functools import partial

from oomwatch.notify.delivery import DeliveryError, Receiver, verdict_of
from oomwatch.records.incident import Incident
from oomwatch.report.event import event_message, event_reason
from oomwatch.report.wording import utc
from oomwatch.sources.kubernetes import WatchedPod
from oomwatch.sources.kubernetes.api import Denied
from oomwatch.sources.source import Unavailable

_RFC_3339 = "%Y-%m-%dT%H:%M:%SZ"
# An object's name has at most 253 characters, and the incident's part needs some of them.
_POD_CHARACTERS = 180


def pod_events(pod: WatchedPod) -> Receiver:
    return Receiver("the writer of Kubernetes Events", "pod_events", partial(_send, pod))


def _send(pod: WatchedPod, incident: Incident, link: str | None, _count: int) -> DeliveryError | None:
    view, api = pod.shared.view, pod.api
    if view is None:
        # `kubectl describe pod` looks for events by the pod's uid.
        return DeliveryError("the pod's uid is unknown, because the pod can't be read")
    last = incident.time or time.time()
    subject = {"apiVersion": "v1", "kind": "Pod", "namespace": api.namespace, "name": api.name, "uid": view.uid}
    # A second try has the same name, so it makes no second event.
    name = f"{api.name[:_POD_CHARACTERS].rstrip('.-')}.{incident.id}-{verdict_of(incident).replace('_', '-')}"
    event = {
        "metadata": {"name": name},
        "involvedObject": subject | {"fieldPath": f"spec.containers{{{pod.container}}}"},
        "type": "Warning",
        "reason": event_reason(incident),
        "message": event_message(incident, link),
        "source": {"component": "oomwatch", "host": view.node},
        "count": incident.repeat.count,
        "firstTimestamp": utc(incident.repeat.first_time or last, _RFC_3339),
        "lastTimestamp": utc(last, _RFC_3339),
    }
    try:
        api.create_event(event)
    except Denied as denial:
        return DeliveryError(denial.reason, refused=True, remedy=denial.remedy)
    except Unavailable as problem:
        return DeliveryError(problem.reason, retry_after=problem.retry_seconds)
    return None
