import pytest


def add(proc, pid, port, cgroup):
    proc.add_vllm(pid, "--port", port)
    for each in (pid, pid + 1):
        proc.write(each, "cgroup", cgroup)


@pytest.mark.parametrize(
    "layout",
    ["0::/system.slice/{}\n", "0::/a.slice/b.slice/{}/payload\n", "4:memory:/\n1:name=systemd:/system.slice/{}\n"],
)
def test_a_units_server_is_found_whenever_it_starts_and_on_whichever_port(proc, watch, layout):
    add(proc, 100, 8000, layout.format("other-chat.service"))
    watcher = watch(unit="chat.service")
    assert (watcher.server(), watcher.target.searched) == (None, False)
    assert watcher.trouble.reason == "no vLLM process runs in chat.service"
    for pid, port in ((200, 8001), (300, 8002)):
        add(proc, pid, port, layout.format("chat.service"))
        assert (watcher.server(), watcher.target.server.address.port, watcher.target.searched) == (pid, port, True)
        proc.end(pid + 1, pid)
        assert [watcher.server(), watcher.server()] == [None, None]


def test_the_url_picks_one_of_a_units_servers_or_finds_its_container(proc, watch):
    add(proc, 100, 8000, "0::/system.slice/two.service\n")
    add(proc, 200, 8001, "0::/system.slice/two.service\n")
    add(proc, 300, 8002, "0::/system.slice/docker-1234.scope\n")
    watcher = watch(unit="two.service")
    assert watcher.server() is None and "several" in watcher.trouble.reason
    assert watch(unit="two.service", url="127.0.0.1:8001").server() == 200
    assert watch(unit="boxed.service", url="127.0.0.1:8002").server() == 300
