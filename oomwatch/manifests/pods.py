"""The pods of manifests, each with its containers that run vLLM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from posixpath import basename

from oomwatch.engine.container_variables import Variables
from oomwatch.engine.containers import holds_vllm, runs_vllm, server_command, starts_vllm
from oomwatch.manifests import kinds, kserve
from oomwatch.manifests.config_maps import ConfigMaps
from oomwatch.manifests.documents import Document
from oomwatch.manifests.kinds import Template, has_gpu
from oomwatch.manifests.values import Mapping, mapping_at, mappings_at, text_at, words_at

# On the pod or its object: the container to watch, whatever it seems to run.
CONTAINER_ANNOTATION = "oomwatch-container"


@dataclass(frozen=True, slots=True)
class Container:
    name: str
    image: str
    command: list[str]
    args: list[str]
    # Only values that are written in the manifest. `$(NAME)` is not replaced, here or in the words above.
    env: dict[str, str]
    # With their values, as far as the input tells them.
    variables: Variables
    # As written, such as {"memory": "24Gi", "nvidia.com/gpu": "1"}.
    limits: dict[str, str]
    # The pod's volumes, by the path where this container mounts them.
    volumes: dict[str, Mapping]
    # The text of each file that it mounts from a ConfigMap of the same input, by its path.
    files: dict[str, str]

    @property
    def argv(self) -> list[str]:
        return server_command(self.command, self.args)

    @property
    def scripts(self) -> dict[str, str]:
        """The text of the files that its command names, by their names."""
        command = " ".join(self.command + self.args)
        return {basename(path): text for path, text in self.files.items() if basename(path) in command}


@dataclass(frozen=True, slots=True)
class Pod:
    document: Document
    # The object that describes it.
    owner: Mapping
    template: Template
    # Those that run vLLM.
    containers: list[Container]

    @property
    def kind(self) -> str:
        return text_at(self.owner, "kind")

    @property
    def name(self) -> str:
        return text_at(self.owner, "metadata", "name") or text_at(self.owner, "metadata", "generateName")

    @property
    def namespace(self) -> str:
        return text_at(self.owner, "metadata", "namespace")

    @property
    def title(self) -> str:
        """Such as "LeaderWorkerSet prod/llama (worker)"."""
        role = f" ({self.template.role})" if self.template.role else ""
        return f"{self.kind} {'/'.join(filter(None, [self.namespace, self.name]))}{role}"


def find_pods(documents: list[Document], names: Sequence[str] = ()) -> list[Pod]:
    """Return every pod in the order of the text, with or without vLLM. A container named in `names` runs it."""
    owners = [(document, owner) for document in documents for owner in document.objects]
    runtimes = [owner for _, owner in owners if owner["kind"] in kserve.RUNTIMES]
    config_maps = ConfigMaps([owner for _, owner in owners])
    pods: list[Pod] = []
    for document, owner in owners:
        is_kserve = kinds.group_of(owner) == kserve.GROUP
        templates = kserve.templates_of(owner, runtimes) if is_kserve else kinds.templates_of(owner)
        read = partial(_container, config_maps, text_at(owner, "metadata", "namespace"))
        found = [_named(owner, template, names) or _with_vllm(template, read, set()) for template in templates]
        # An image that runs vLLM in one of the object's pods holds it in the others too.
        images = {text_at(container, "image") for containers in found for container in containers}
        for template, containers in zip(templates, found, strict=True):
            if images and not containers:
                containers = _with_vllm(template, read, images)
            if template.follows_leader:
                containers = template.containers[:1] if found[0] else []
            pods.append(Pod(document, owner, template, [read(each, template) for each in containers]))
    return pods


def named_container(owner: Mapping, template: Template) -> str:
    """Return the container that the user's annotation names, or nothing."""
    holders = (template.metadata, mapping_at(owner, "metadata"))
    return next(filter(None, (text_at(each, "annotations", CONTAINER_ANNOTATION) for each in holders)), "")


def _named(owner: Mapping, template: Template, names: Sequence[str]) -> list[Mapping]:
    by_name = {text_at(each, "name"): each for each in template.containers}
    wanted = filter(None, [named_container(owner, template), *names, template.vllm_container])
    return [by_name[name] for name in wanted if name in by_name][:1]


def _with_vllm(template: Template, read: Callable[[Mapping, Template], Container], images: set[str]) -> list[Mapping]:
    found = []
    for index, each in enumerate(template.containers):
        container, gpu = read(each, template), has_gpu(each)
        has_vllm = container.image in images or holds_vllm(container.image)
        command, args = container.command, container.args
        if template.is_ray_node and index == 0:
            # KubeRay hands the words to a shell, and adds its own.
            command, args = ["bash", "-c"], [" ".join([*command, *args, "&& ray start"])]
        if runs_vllm(container.image, command, args, gpu, has_vllm) or any(
            map(starts_vllm, container.scripts.values())
        ):
            found.append(each)
    return found


def _container(config_maps: ConfigMaps, namespace: str, container: Mapping, template: Template) -> Container:
    volumes = {text_at(each, "name"): each for each in template.merged_volumes + mappings_at(template.spec, "volumes")}
    variables = {text_at(each, "name"): each for each in mappings_at(container, "env")}
    limits = mapping_at(container, "resources", "limits")
    mounts = [(each, volumes.get(text_at(each, "name"), {})) for each in mappings_at(container, "volumeMounts")]
    return Container(
        name=text_at(container, "name"),
        image=text_at(container, "image"),
        command=words_at(container, "command"),
        args=words_at(container, "args"),
        env={name: text_at(each, "value") for name, each in variables.items() if not each.get("valueFrom")},
        variables=config_maps.variables(namespace, container, template.variables),
        limits={name: amount for name, amount in limits.items() if isinstance(amount, str)},
        volumes={text_at(mount, "mountPath").rstrip("/"): volume for mount, volume in mounts},
        files={path: text for mount in mounts for path, text in config_maps.files(namespace, *mount).items()},
    )
