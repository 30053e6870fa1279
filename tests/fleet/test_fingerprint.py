import pytest

from oomwatch.fleet.fingerprint import steady_words


@pytest.mark.parametrize(
    ("template", "one", "other"),
    [
        ("cannot connect to {}:29500", "chat-7d9f8b6c5d-x7k2p", "chat-5c6b7d8f9-q2w4z"),
        ("cannot connect to {}:29500", "chat-0-1.chat", "chat-12-1.chat"),
        ("connection closed by peer [{}]:4312", "fd00:10:a::3f", "fd00:10:b::c"),
        ("connection closed by peer [{}]:4312", "10.1.2.3", "10.244.12.130"),
        ("Xid on {}", "GPU-5ebe9f43-ac33-420d-b2c1-0a6e69f1d2aa", "GPU-00aa11bb-1234-4fff-9c9c-fedcbafedcba"),
        ("KeyError: 'cmpl-{}-0'", "9f3a61c2ab", "0bb7ee14dd"),
        ("No such file: '/tmp/{}/kernel.so'", "tmpab3k_x9z", "tmpqq0wme1r"),
        ("worker {} failed: " + "a long explanation " * 20, "7", "41234"),
    ],
)
def test_what_differs_between_servers_is_left_out(template, one, other):
    assert steady_words(template.format(one)) == steady_words(template.format(other))


@pytest.mark.parametrize(
    "message", ["c10::Error: device-side assert triggered", "Qwen2ForCausalLM has no fp8-e4m3 kernel at 0x7f3a"]
)
def test_the_words_of_an_error_stay(message):
    assert steady_words(message) == message.replace("0x7f3a", "").translate(dict.fromkeys(b"0123456789"))
