"""`oomwatch inject`."""

import re
from typing import Any

import click

from oomwatch.cli.manifest_input import read_manifest_file
from oomwatch.cli.options import option
from oomwatch.cli.output import write_result
from oomwatch.manifests.documents import read_documents
from oomwatch.manifests.injection import Options, inject
from oomwatch.manifests.sidecar import DEFAULT_IMAGE
from oomwatch.supervisor.oomwatch import warn


def _image(_context: click.Context, _option: click.Parameter, text: str) -> str:
    if not re.fullmatch(r"[\w\[][\w.:/@\[\]-]*", text, re.ASCII) or "://" in text:
        raise click.BadParameter(f"expected an image such as REGISTRY/oomwatch:TAG, not {text[:80]!r}")
    return text


@click.command("inject", short_help="Add the sidecar to Kubernetes manifests.")
@click.argument("path", default="-", metavar="[FILE|-]")
@option("--image", metavar="IMAGE", default=DEFAULT_IMAGE, show_default=True, callback=_image, help="oomwatch's image.")
@option("--probe", is_flag=True, help="Also load the probe into vLLM.")
@option("--events", is_flag=True, help="Let the sidecar put each verdict on its pod as a Kubernetes Event.")
@option("--keep-account", is_flag=True, help="Leave pods with the account `default`, and give it the sidecar's rights.")
@option("--container", "containers", multiple=True, metavar="NAME", help="A container of this name runs vLLM.")
@option("--skip", "skipped", multiple=True, metavar="NAME", help="Leave the object of this name as it is.")
def command(path: str, **options: Any) -> None:
    """Print Kubernetes manifests with the sidecar and its RBAC added to each pod that runs vLLM.

    The manifests are YAML or JSON, from FILE or from standard input. Standard error says what was done and skipped.

    \b
    helm template my-release my-chart | oomwatch inject --image REGISTRY/oomwatch:TAG
    """
    name, data = read_manifest_file(path)
    text, notes = inject(name, read_documents(name, data), Options(**options))
    write_result(text)
    for note in notes:
        warn(note)
