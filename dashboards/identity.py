"""PromQL that says what runs where, for sidecars of any release, on Kubernetes or off it."""

# What tells servers apart. A new pod may get an old one's address. Off Kubernetes there is no `pod`.
SERVER = "instance, pod"
LABELS = "namespace, workload, model, vllm_version, provenance, origin_node, replica_node_rank"
# The letters of generated names, in k8s.io/apimachinery's util/rand.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
# The pod of a Deployment, of a StatefulSet, or of neither.
_POD_NAME = f"(.+?)(-{_RANDOM}{{6,10}}-{_RANDOM}{{5}}|-[0-9]+)?"
# The label to set, its new value, and the label and pattern that must match. Later rows win.
_RELABELINGS = (
    ("model", "unknown", "model", ""),
    ("vllm_version", "unknown", "vllm_version", ""),
    ("namespace", "$1", "origin_namespace", "(.+)"),
    ("workload", "$1", "instance", "(.+)"),
    ("workload", "$1", "pod", _POD_NAME),
    ("workload", "$1", "origin_workload", "(.+)"),
)
FILTERS = ("namespace", "model", "workload")


def present(selector: str) -> str:
    """One series for each server that answers. Two would break a join, and may overlap for a while after a change."""
    return f"topk by ({SERVER}) (1, {_infos('%s', selector)})"


def present_or_gone(selector: str) -> str:
    """The same with the servers that are gone, each as what it was for longest."""
    past = _infos("count_over_time(%s[$__range])", selector)
    return f"topk by ({SERVER}) (1, {_infos('%s', selector)} or on ({SERVER}) ({past}))"


def ever(selector: str) -> str:
    """Everything that any server was within the dashboard's range."""
    return _infos("count_over_time(%s[$__range])", selector)


def _infos(form: str, selector: str) -> str:
    """An older sidecar has only oomwatch_info."""
    return f" or on ({SERVER}) ".join(form % f"oomwatch_{name}{selector}" for name in ("server_info", "info"))


def chosen(infos: str, by: str = f"{SERVER}, {LABELS}", filters: tuple[str, ...] = FILTERS) -> str:
    """The series of `infos` that the variables in `filters` let through, with the labels `by` and the value 1."""
    for relabeling in _RELABELINGS:
        infos = f"label_replace({infos}, {_quoted(*relabeling)})"
    if filters:
        # A selector can't see labels that a query makes. So those that match get a mark.
        joined = f"label_join({infos}, {_quoted('chosen', ';', *filters)})"
        pattern = ";".join(f"(${name})" for name in filters)
        marked = f"label_replace({joined}, {_quoted('chosen', 'yes', 'chosen', pattern)})"
        infos = f"{marked} and on (chosen) label_replace(vector(1), {_quoted('chosen', 'yes', 'chosen', '')})"
    return f"group by ({by}) ({infos})"


def _quoted(*texts: str) -> str:
    return ", ".join(f'"{text}"' for text in texts)
