import subprocess

import pytest

from oomwatch.engine.container_variables import Variables, server_words

ENV = {"N": "4", "EMPTY": "", "MORE": "--a 1  --b"}


@pytest.mark.parametrize(
    "script",
    [
        "vllm serve m --n $N --quoted \"$MORE\" '$N' $MORE $EMPTY",
        "vllm serve m ${N:-9} ${EMPTY:-9} ${UNSET:-9} ${UNSET-9} x${EMPTY-9} ${N:?}",
        'N=5; export M="org/$N"\nvllm serve "$M" --n=$N',
        "N=5 vllm serve m $N",
        'A="--a $N"\nA="$A --b"\nif true; then true; fi\nB=2 && vllm serve m $A $B',
        "vllm serve m $((N * 2 + ${N})) $(( $N*N ))",
        'vllm serve "$@" --last',
    ],
)
def test_the_words_are_those_that_a_shell_gives(script):
    command = ["/bin/sh", "-c", script, "name", "m", "--n", "a b"]
    printing = [*command[:2], f'vllm() {{ printf "%s\\n" vllm "$@"; }}\n{script}', *command[3:]]
    given = subprocess.run(printing, env=ENV, capture_output=True, text=True, check=True).stdout.splitlines()
    assert server_words(command, Variables(dict(ENV))) == given


@pytest.mark.parametrize(
    "before", ["if a; then\n N=5\nfi", "if a; then N=5; fi", "[ -n a ] && N=5", "N=$(nproc)", "N=(1 2)", "N=$OTHER"]
)
def test_a_value_that_only_a_run_would_show_stays_as_written(before):
    assert server_words(["sh", "-c", f"{before}\nvllm serve m ${{N:-9}}"], Variables(dict(ENV)))[-1] == "${N:-9}"


def test_a_default_is_not_taken_where_a_missing_config_map_may_set_the_variable():
    assert server_words(["sh", "-c", "vllm serve ${M:-m}"], Variables({}, complete=False))[-1] == "${M:-m}"


def test_without_a_shell_only_kubernetes_replaces_variables():
    words = server_words(["vllm", "serve", "$N", "$(N)", "$$(N)", "$(MORE)", "--model", "m"], Variables(dict(ENV)))
    assert words == ["vllm", "serve", "m", "$N", "4", "$(N)", ENV["MORE"]]


def test_a_value_that_doubles_on_each_line_becomes_unknown():
    assert server_words(["sh", "-c", "N=$N$N\n" * 99 + "vllm serve $N"], Variables(dict(ENV)))[-1] == "$N"
