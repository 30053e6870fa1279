"""The script that keeps the flag table up to date, on made-up parsers."""

from pathlib import Path

from benchmarks.flag_table import (
    Flag,
    Table,
    differences,
    flags_of,
    merged,
    other_differences,
    present_table,
    rewritten,
)
from oomwatch.engine import flag_table

OLD, MIDDLE, NEW = (0, 10, 0), (0, 11, 0), (0, 12, 0)
SOURCE = Path(flag_table.__file__).read_text()


def action(*names, nargs=None, kind="Action", default="None"):
    return {"names": list(names), "nargs": nargs, "class": kind, "default": default}


def test_the_table_is_written_as_the_script_writes_it():
    assert rewritten(SOURCE, present_table()) == SOURCE


def test_reads_each_kind_of_flag():
    actions = [
        action(),
        action("--size", "-s", "--other-size"),
        action("--on", "--no-on", nargs=0),
        action("--old-on", nargs="?", kind="StoreBoolean"),
        action("--token", nargs="?"),
        action("--enable-x", "--disable-x", nargs=0),
        action("--names", nargs="+"),
    ]
    found = {name: flag.kind + flag.short for name, flag in flags_of(actions, NEW).items()}
    assert found == {
        "--size": "-s",
        "--other-size": "",
        "--on": "!",
        "--old-on": "!",
        "--token": "",
        "--enable-x": "!",
        "--names": "+",
    }


def test_a_new_release_extends_ends_and_adds_flags():
    before = Table([OLD, MIDDLE], {"--kept": Flag(OLD, MIDDLE), "--gone": Flag(OLD, MIDDLE)})
    found = flags_of([action("--kept"), action("--added", "-a", nargs=0)], NEW)
    after, module = merged(before, NEW, found), {}
    exec(rewritten(SOURCE, after), module)
    assert module["RELEASES"] == [OLD, MIDDLE, NEW]
    assert module["LIFETIMES"] == {"--kept": (OLD, NEW), "--gone": (OLD, MIDDLE), "--added": (NEW, NEW)}
    assert (module["SWITCHES"], module["ALIASES"]["-a"]) == ({"--added"}, "--added")
    assert [line.split()[0] for line in differences(before, after, NEW, found)] == ["the", "--added:", "--gone"]


def test_an_old_release_corrects_a_lifetime_and_not_a_kind():
    before = Table([OLD, MIDDLE, NEW], {"--earlier": Flag(NEW, NEW, "+"), "--later": Flag(OLD, NEW)})
    after = merged(before, OLD, flags_of([action("--earlier")], OLD))
    assert after.flags == {"--earlier": Flag(OLD, NEW, "+"), "--later": Flag(MIDDLE, NEW)}


def test_a_gap_in_a_lifetime_is_reported():
    table = Table([OLD, MIDDLE, NEW], {"--gap": Flag(OLD, NEW)})
    (line,) = differences(table, merged(table, MIDDLE, {}), MIDDLE, {})
    assert line.startswith("--gap is missing")


def test_reports_defaults_and_names_that_oomwatch_does_not_know():
    described = {
        "version": "0.6.3",
        "actions": [
            action("--max-loras", "--lora-slots", default="2"),
            action("--swap-space", default="4.0"),
            action("--enable-x", "--disable-x"),
        ],
        "unset": "Namespace(tensor_parallel_size=1, max_logprobs=5)",
    }
    assert other_differences(described, (0, 6, 3)) == [
        "--lora-slots is another name of --max-loras",
        "the default of --max-loras is 2, not 1",
        "--enable-x has an opposite",
        "--max-logprobs=5 is read as set",
    ]
