import pytest

from tests.support.command_line import runner

SERVE = ("--", "vllm", "serve", "m")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "give the command to rehearse"),
        (("--gpu-memory", "A100", *SERVE), "A100-40GB or A100-80GB"),
        (("--skip", "images,nothing", *SERVE), "not 'nothing'"),
        (("--context", "long", *SERVE), "--context needs a number of tokens"),
        (("--timeout", "0", *SERVE), "--timeout"),
        ((*SERVE, "--fix"), "--fix is an option of oomwatch rehearse"),
        ((*SERVE, "--gpu-memory", "H100"), "--gpu-memory is an option of oomwatch rehearse"),
        (("--log-dir", "/dev/null/logs", *SERVE), "cannot make a folder"),
        (("--", "/none/vllm serve m --gpu-memory 0.5"), "cannot find '/none/vllm'"),
    ],
)
def test_unusable_input_is_refused_in_one_line(monkeypatch, capsys, arguments, words):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert words in runner(monkeypatch, capsys)("rehearse", *arguments).refusal()
