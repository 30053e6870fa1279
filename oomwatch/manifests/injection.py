"""Manifests to the same manifests with sidecars, and an account of what was done."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from oomwatch.manifests import sidecar
from oomwatch.manifests.documents import Document
from oomwatch.manifests.permissions import name_for, rbac_for, settle_account
from oomwatch.manifests.pod_changes import add_probe, add_sidecar, own_container
from oomwatch.manifests.pods import CONTAINER_ANNOTATION, Pod, find_pods, named_container
from oomwatch.manifests.values import Mapping, mapping_at, text_at, to_yaml
from oomwatch.records.errors import UserError

# The comments at a document's start. Helm names the template there.
_HEADER = re.compile(r"(?:%.*\n)*(?:---[ \t]*)?((?:[ \t]*(?:#.*)?\r?\n)*)")
_RUN = re.compile(r"\boomwatch\s+run\b")
_NO_IMAGE = f"these pods start only on a node that has the image {sidecar.DEFAULT_IMAGE}. Name yours with --image"
_MOVED = "a pod with a new account loses the pull secrets and cloud identity of `default`. --keep-account keeps them"
_BOUND_DEFAULT = (
    "every pod with the account `default` may now read the specs and logs of its namespace's pods."
    " To avoid that, name another account in vLLM's pod"
)


@dataclass(frozen=True, slots=True)
class Options:
    image: str = sidecar.DEFAULT_IMAGE
    probe: bool = False
    events: bool = False
    # Pods that name no account stay with `default`.
    keep_account: bool = False
    # Names of containers that run vLLM, and of objects to leave alone.
    containers: Sequence[str] = ()
    skipped: Sequence[str] = ()


def inject(name: str, documents: list[Document], options: Options) -> tuple[str, list[str]]:
    """Return the new text, and the lines for the user. The documents' values are changed."""
    injection, pods = _Injection(documents, options), find_pods(documents, options.containers)
    for _, group in groupby(pods, lambda pod: id(pod.owner)):
        own = list(group)
        try:
            injection.change_object(own)
        except UserError as error:
            raise UserError(f"{name}, line {own[0].document.line}, {own[0].title}: {error}") from None
    strays = [each.line for each in documents if each.value is not None and not text_at(each.value, "kind")]
    notes = [f"skipped the document at line {line}: it has no `kind`" for line in strays]
    return _text(documents, injection.added), notes + injection.notes + injection.closing_notes(pods)


@dataclass(slots=True)
class _Injection:
    documents: list[Document]
    options: Options
    notes: list[str] = field(default_factory=list)
    # For each document that has changed, by its `id`: the objects to put before it.
    added: dict[int, list[Mapping]] = field(default_factory=dict)
    # The kind, namespace and name of each object so far.
    known: set[tuple[str, ...]] = field(default_factory=set)
    added_sidecar: bool = False
    moved_account: bool = False
    bound_default: bool = False

    def __post_init__(self) -> None:
        self.known = {_identity(each) for document in self.documents for each in document.objects}

    def change_object(self, pods: list[Pod]) -> None:
        """`pods` are all those of one object."""
        accounts = []
        for pod in pods:
            if reason := self._reason_to_skip(pod):
                self.notes.append(f"skipped {pod.title}: {reason}")
            elif watcher := own_container(pod, sidecar.NAME):
                add_probe(pod, watcher)
                self.added.setdefault(id(pod.document), [])
                self.notes.append(f"added the probe to {pod.title}, which already has the sidecar")
            else:
                accounts.append(self._add_sidecar(pod))
        if accounts:
            rbac = rbac_for(pods[0], accounts, self.options.events)
            new = [each for each in rbac if _identity(each) not in self.known]
            self.known.update(map(_identity, new))
            self._put_before(pods[0], new)

    def closing_notes(self, pods: list[Pod]) -> list[str]:
        names = {container.name for pod in pods for container in pod.containers}
        notes = [f"--container {name} matches no container" for name in self.options.containers if name not in names]
        owners = {pod.name for pod in pods}
        notes += [f"--skip {name} matches no object with a pod" for name in self.options.skipped if name not in owners]
        if not names and not any(own_container(pod, sidecar.NAME) for pod in pods):
            advice = ". If one does, name its container with --container" if pods else ""
            notes.append(f"found no pod that runs vLLM{advice}")
        notes += [_MOVED] * self.moved_account + [_BOUND_DEFAULT] * self.bound_default
        notes += [_NO_IMAGE] * (self.added_sidecar and self.options.image == sidecar.DEFAULT_IMAGE)
        return [f"warning: {note}" for note in notes]

    def _reason_to_skip(self, pod: Pod) -> str | None:
        holders = (mapping_at(pod.owner, "metadata"), pod.template.metadata)
        if any(text_at(each, "labels", sidecar.LABEL) == "skip" for each in holders):
            return "it is labelled oomwatch=skip"
        if pod.name in self.options.skipped:
            return "--skip names it"
        if own_container(pod, sidecar.NAME):
            wants_probe = self.options.probe and pod.containers and not own_container(pod, sidecar.PROBE_NAME)
            return pod.template.obstacle if wants_probe else "it already has the sidecar"
        if not pod.containers:
            return _missing_container(pod) or "no container runs vLLM"
        if _RUN.search(" ".join(pod.containers[0].argv)):
            return "`oomwatch run` already watches it"
        return pod.template.obstacle

    def _add_sidecar(self, pod: Pod) -> str:
        """Return the pod's account."""
        options = self.options
        cautions = add_sidecar(pod, options.image, options.events)
        if options.probe:
            add_probe(pod, own_container(pod, sidecar.NAME) or {})
        # An account `default` in the input is there to give the pods something.
        keep_default = options.keep_account or ("ServiceAccount", pod.namespace, "default") in self.known
        account = settle_account(pod, keep_default)
        is_new = account == name_for(pod)
        self.added_sidecar = True
        self.moved_account |= is_new
        self.bound_default |= account == "default"
        what = "the sidecar and the probe" if options.probe else "the sidecar"
        how = f"container {pod.containers[0].name}, {'new ' * is_new}account {account}"
        self.notes.append(f"added {what} to {pod.title}: {how}")
        self.notes += [f"warning: {pod.title}: {each}" for each in [_missing_container(pod), *cautions] if each]
        return account

    def _put_before(self, pod: Pod, objects: list[Mapping]) -> None:
        """A bare Pod is refused while its account is missing, and the namespace may be an earlier item of a List."""
        before, value = self.added.setdefault(id(pod.document), []), pod.document.value
        items = value["items"] if value["kind"] == "List" else []
        if (index := next((index for index, each in enumerate(items) if each is pod.owner), None)) is None:
            before += objects
        else:
            items[index:index] = objects


def _missing_container(pod: Pod) -> str | None:
    name = named_container(pod.owner, pod.template)
    if name and all(each.get("name") != name for each in pod.template.containers):
        return f"the annotation {CONTAINER_ANNOTATION} names {name}, but there is no such container"
    return None


def _identity(value: Mapping) -> tuple[str, ...]:
    return value["kind"], text_at(value, "metadata", "namespace"), text_at(value, "metadata", "name")


def _text(documents: list[Document], added: dict[int, list[Mapping]]) -> str:
    """Only a document that has changed is written anew. JSON then becomes YAML, which can hold several."""
    pieces = []
    for document in documents:
        if id(document) not in added and not (added and document.is_json):
            pieces.append(document.text)
            continue
        header = "" if document.is_json else next(_HEADER.finditer(document.text))[1].replace("\r", "").strip()
        text = "".join(f"---\n{to_yaml(each)}" for each in added.get(id(document), []))
        text += "\n".join(filter(None, ["---", header, to_yaml(document.value)]))
        pieces.append(text.replace("\n", "\r\n") if "\r\n" in document.text else text)
    return "".join(pieces)
