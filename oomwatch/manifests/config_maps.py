"""The variables and files that a container gets, also from the ConfigMaps of the same input."""

from oomwatch.engine.container_variables import Variables, expand_variables, usable
from oomwatch.manifests.values import Mapping, is_true, mapping_at, mappings_at, text_at


class ConfigMaps:
    def __init__(self, objects: list[Mapping]) -> None:
        self._by_name: dict[str, dict[str, Mapping]] = {}
        for each in objects:
            if each["kind"] == "ConfigMap":
                name, namespace = text_at(each, "metadata", "name"), text_at(each, "metadata", "namespace")
                self._by_name.setdefault(name, {})[namespace] = mapping_at(each, "data")

    def variables(self, namespace: str, container: Mapping, given: dict[str, str]) -> Variables:
        """`given` are those that a controller sets."""
        values: dict[str, str | None] = dict(given)
        complete = True
        for source in mappings_at(container, "envFrom"):
            data = self._data(namespace, mapping_at(source, "configMapRef"))
            # A Secret is taken to hold no flags.
            complete &= data is not None or "configMapRef" not in source
            for key in data or {}:
                values[text_at(source, "prefix") + key] = usable(key, text_at(data, key))
        for each in mappings_at(container, "env"):
            name, reference = text_at(each, "name"), mapping_at(each, "valueFrom", "configMapKeyRef")
            data, key = self._data(namespace, reference), text_at(reference, "key")
            if not each.get("valueFrom"):
                written = usable(name, text_at(each, "value"))
                values[name] = written and usable(name, expand_variables(written, values))
            elif data is None or key in data or not is_true(reference.get("optional")):
                values[name] = usable(name, text_at(data, key)) if data and key in data else None
        return Variables(values, complete)

    def files(self, namespace: str, mount: Mapping, volume: Mapping) -> dict[str, str]:
        """Return the text of each file that the mount brings, by its path in the container."""
        source, place = mapping_at(volume, "configMap"), text_at(mount, "mountPath").rstrip("/")
        data = self._data(namespace, source) or {}
        keys = {text_at(each, "path"): text_at(each, "key") for each in mappings_at(source, "items")}
        files = {path: text_at(data, key) for path, key in (keys or {key: key for key in data}).items()}
        if (only := text_at(mount, "subPath")) in files:
            return {place: files[only]}
        return {f"{place}/{path}": text for path, text in files.items()}

    def _data(self, namespace: str, reference: Mapping) -> Mapping | None:
        """An object without a namespace may go to any."""
        found = self._by_name.get(text_at(reference, "name"), {})
        places = [namespace, ""] if namespace else ["", *list(found)[:1]]
        return next((found[place] for place in places if place in found), None)
