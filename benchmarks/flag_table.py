"""Brings oomwatch/engine/flag_table.py up to date with installed releases of vLLM, by reading their argument parsers.

Run it from the repository's root: python -m benchmarks.flag_table [--write] .tools/vllm-*/bin/python
It prints what differs, and exits 1 if anything does. `--write` corrects the table; defaults are only compared.
"""

import argparse
import json
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from oomwatch.engine import flag_table
from oomwatch.engine.cards import CARDS
from oomwatch.engine.flags import default
from oomwatch.engine.logs.settings import read_arguments
from oomwatch.engine.version import NEWEST, Version, format_version, parse_version
from oomwatch.gpusim.installation import find_installation
from oomwatch.gpusim.simulation import simulate
from oomwatch.records.launch import Launch

# It runs in the release's own Python. vLLM builds no parser until it has found a GPU.
DESCRIBE_PARSER = """
import argparse, importlib, importlib.metadata, json

def first_with(name, *modules):
    for module in modules:
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            last = error
    raise last

parser = first_with("FlexibleArgumentParser", "vllm.utils.argparse_utils", "vllm.utils")()
try:
    parser = first_with("ServeSubcommand", "vllm.entrypoints.cli.serve")().subparser_init(parser.add_subparsers())
except ModuleNotFoundError:
    # Old releases build `vllm serve` inside their main function, where they add --config.
    parser = first_with("make_arg_parser", "vllm.entrypoints.openai.cli_args")(parser)
    if hasattr(parser, "_pull_args_from_config"):
        parser.add_argument("--config")
actions = [
    {"names": each.option_strings, "nargs": each.nargs, "class": type(each).__name__, "default": str(each.default)}
    for each in parser._actions
]
unset = repr(argparse.ArgumentParser.parse_known_args(parser, [])[0])
print("\\n" + json.dumps({"version": importlib.metadata.version("vllm"), "actions": actions, "unset": unset}))
"""


@dataclass(frozen=True)
class Flag:
    first: Version
    last: Version
    # "!" for a switch, "+" for a flag with several values.
    kind: str = ""
    short: str = ""


@dataclass(frozen=True)
class Table:
    releases: list[Version]
    flags: dict[str, Flag]


def present_table() -> Table:
    shorts = {flag: alias for alias, flag in flag_table.ALIASES.items() if not alias.startswith("--")}
    kinds = dict.fromkeys(flag_table.SWITCHES, "!") | dict.fromkeys(flag_table.LISTS, "+")
    lifetimes = flag_table.LIFETIMES.items()
    flags = {name: Flag(*lifetime, kinds.get(name, ""), shorts.get(name, "")) for name, lifetime in lifetimes}
    return Table(flag_table.RELEASES, flags)


def flags_of(actions: list[dict], release: Version) -> dict[str, Flag]:
    """The flags of one parser. A second long name is a flag of its own, since it may be younger."""
    flags = {}
    for action in actions:
        names = [name for name in action["names"] if name.startswith("--") and not name.startswith("--no-")]
        names = names[:1] if _has_opposite(action) else names
        # -O is no alias: it takes its value without a space.
        short = next((name for name in action["names"] if not name.startswith("--") and name != "-O"), "")
        is_switch = action["nargs"] == 0 or action["class"] == "StoreBoolean"
        kind = "!" if is_switch else "+" if action["nargs"] in ("+", "*") else ""
        flags |= {name: Flag(release, release, kind, short if name == names[0] else "") for name in names}
    return flags


def _has_opposite(action: dict) -> bool:
    return {"--enable", "--disable"} <= {"--" + name[2:].partition("-")[0] for name in action["names"]}


def merged(table: Table, release: Version, found: dict[str, Flag]) -> Table:
    """The table with one release's flags. A flag's kind is that of its last release."""
    releases = sorted({*table.releases, release})
    flags = dict(found)
    for name, flag in table.flags.items():
        having = {each for each in table.releases if flag.first <= each <= flag.last and each != release}
        if seen := found.get(name):
            having.add(release)
            flag = replace(flag, kind=seen.kind if release >= flag.last else flag.kind, short=flag.short or seen.short)
        if having:
            flags[name] = replace(flag, first=min(having), last=max(having))
    return Table(releases, flags)


def rewritten(source: str, table: Table) -> str:
    """The source of flag_table.py, with this table in it."""
    groups: dict[tuple[Version, Version], list[str]] = {}
    for name, flag in sorted(table.flags.items()):
        groups.setdefault((flag.first, flag.last), []).append(name[2:] + flag.kind + (flag.short and f"/{flag.short}"))
    rows = [
        f"{format_version(first)}..{'' if last == table.releases[-1] else format_version(last)} "
        + " ".join(groups[first, last])
        for first, last in sorted(groups, key=lambda lifetime: (lifetime[0], [-part for part in lifetime[1]]))
    ]
    texts = {
        "_RELEASES": textwrap.fill(" ".join(map(format_version, table.releases)), 120),
        "_FLAGS": "\n".join(textwrap.fill(row, 120, subsequent_indent="    ", break_on_hyphens=False) for row in rows),
    }
    return re.sub(
        r'(?s)(_RELEASES|_FLAGS) = """.*?"""', lambda match: f'{match[1]} = """\n{texts[match[1]]}\n"""', source
    )


def differences(before: Table, after: Table, release: Version, found: dict[str, Flag]) -> list[str]:
    lines = [] if release in before.releases else ["the table lacks this release"]
    for name in sorted(before.flags.keys() | after.flags.keys()):
        old, new = before.flags.get(name), after.flags.get(name)
        if new and name not in found and new.first <= release <= new.last:
            lines.append(f"{name} is missing between releases that have it, which the table can't say")
        elif name not in found and old and old.last == before.releases[-1] < release:
            lines.append(f"{name} is gone")
        elif old != new and not (old and release > before.releases[-1] and new == replace(old, last=release)):
            lines.append(f"{name}: {old} -> {new}")
    return lines


def other_differences(described: dict, release: Version) -> list[str]:
    """What has to be corrected by hand: defaults, second long names, opposites, and the newest version."""
    launch = Launch(version=described["version"])
    lines = [f"raise NEWEST in oomwatch/engine/version.py to {release}"] if release > NEWEST else []
    opposites = flag_table.OPPOSITES if release >= flag_table.OPPOSITES_SINCE else {}
    for action in described["actions"]:
        names = list(flags_of([action], release))
        lines += [f"{name} is another name of {names[0]}" for name in names[1:] if name not in flag_table.ALIASES]
        if names and _has_opposite(action) != (names[0] in opposites):
            lines.append(f"{names[0]} has {'an' if _has_opposite(action) else 'no'} opposite")
        ours, theirs = names and default(launch, names[0]), action["default"].lower()
        # With None, vLLM decides after parsing.
        if ours and theirs != "none" and theirs.removesuffix(".0") != ours.removesuffix(".0"):
            lines.append(f"the default of {names[0]} is {theirs}, not {ours}")
    if release < (0, 9, 0):
        # Such a release logs all its arguments, so oomwatch has to know each one's default.
        read_arguments(f"args: {described['unset']}", launch)
        lines += [f"{flag}={value} is read as set" for flag, value in launch.flags.items() if value != "false"]
    return lines


def describe(python: str) -> dict:
    with simulate(find_installation(python), CARDS["L4"]) as simulation:
        environment = {**simulation.environment, "HF_HUB_OFFLINE": "1"}
        output = subprocess.check_output([python, "-c", DESCRIBE_PARSER], env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pythons", nargs="+", metavar="PYTHON", help="an interpreter that has vLLM installed")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    table, differs = present_table(), False
    for python in arguments.pythons:
        described = describe(python)
        release = parse_version(described["version"])
        if release is None:
            parser.error(f"{python} has vLLM {described['version']}, which is no release")
        found = flags_of(described["actions"], release)
        before, table = table, merged(table, release, found)
        lines = differences(before, table, release, found) + other_differences(described, release)
        print(f"vLLM {described['version']}: {len(found)} flags, {len(lines)} differences", *lines, sep="\n  ")
        differs |= bool(lines)
    if arguments.write:
        path = Path(flag_table.__file__)
        path.write_text(rewritten(path.read_text(), table))
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
