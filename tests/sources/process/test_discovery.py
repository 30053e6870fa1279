import pytest

from oomwatch.sources.address import Address
from tests.support.proc import serve

URL = "http://127.0.0.1:8001"


def test_look_alikes_are_passed_over_and_the_server_is_found_while_it_loads(proc, watch):
    proc.add(10, ["python", "/opt/env/bin/oomwatch", "run", "--", "vllm", "serve", "m"])
    proc.add(11, ["vim", "vllm", "serve"])
    proc.add(12, ["grep", "VLLM::EngineCore"])
    proc.add(13, ["python", "/opt/env/bin/vllm", "bench", "serve"])
    watcher = watch()
    assert watcher.poll().pid is None and watcher.trouble.state == "waiting"

    proc.add(
        100, serve("--port=8005", "--host", "0.0.0.0"), parent=10, env={"CUDA_VISIBLE_DEVICES": "1", "HF_TOKEN": "x"}
    )
    survey = watcher.poll()
    assert (survey.pid, survey.env, watcher.trouble) == (100, {"CUDA_VISIBLE_DEVICES": "1"}, None)
    assert watcher.target.server.address == Address("127.0.0.1", 8005)


def test_an_old_shell_that_execs_vllm_is_found(proc, watch):
    proc.add(100, ["bash", "entrypoint.sh"], age=600)
    watcher = watch()
    watcher.poll()
    proc.retitle(100, serve())
    assert any(watcher.server() == 100 for _ in range(10))


def test_several_servers_are_told_apart_by_port(proc, watch):
    proc.add_vllm(100, "--port", 8002)
    proc.add_vllm(200, "--port", 8001)
    assert watch(url=URL).server() == 200
    assert watch(url="localhost:8003").server() is None
    undecided = watch()
    assert undecided.server() is None
    assert "PID 100 on port 8002" in undecided.trouble.reason and "PID 200 on port 8001" in undecided.trouble.reason
    proc.add_vllm(300)
    assert undecided.server() == 300


def test_the_port_may_be_in_a_config_file(proc, watch):
    proc.add_vllm(100, "--config", "serve.yaml")
    proc.write(100, "cwd/serve.yaml", "max-model-len: 4096\nport: 8001  # ours\n")
    proc.add_vllm(200, "--config", "serve.yaml", "--port", 8002)
    proc.write(200, "cwd/serve.yaml", "port: 8001\n")
    assert (watch(url=URL).server(), watch(url="localhost:8002").server()) == (100, 200)


@pytest.mark.parametrize(
    ("arguments", "address"),
    [
        ("", Address()),
        ("--port 1 --port=8001 --host ::", Address("::1", 8001)),
        ("--port 99999", Address()),
        ("--ssl_certfile c.pem --config missing.yaml", Address(tls=True)),
        ("--uds /run/v.sock", Address(unix_socket="/run/v.sock")),
        ("--headless --data-parallel-rpc-port 13345", None),
    ],
)
def test_where_a_server_listens(proc, watch, arguments, address):
    proc.add_vllm(100, *arguments.split())
    watcher = watch()
    assert watcher.server() == 100 and watcher.target.server.address == address


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ('{"host": "::", "port": 8001}', Address("::1", 8001)),
        ("---\n  'port':\n    8001\n  ssl_certfile: a b.pem\n", Address(port=8001, tls=True)),
        ("chat-template: |\n  port: 1\nhost: null\n", Address()),
        ("headless: true\n", None),
        ("port: [", Address()),
    ],
)
def test_a_config_file_is_read_as_yaml_in_the_servers_own_root(proc, watch, text, address):
    proc.add_vllm(100, "--config", "/etc/serve.yaml")
    proc.write(100, "root/etc/serve.yaml", text)
    watcher = watch()
    assert watcher.server() == 100 and watcher.target.server.address == address


def test_an_application_is_found_by_its_engines_title_and_its_socket(proc, watch):
    for pid in (100, 200):
        proc.add(pid, ["python", "app.py"])
        proc.add(pid + 1, ["VLLM::EngineCore"], parent=pid)
    proc.listen(200, 8001)
    assert watch(url=URL).roles() == {200: "server", 201: "engine"}


def test_a_leftover_is_no_server(proc, watch):
    proc.add(101, ["VLLM::EngineCore"], parent=1)
    assert watch().server() is None


def test_behind_a_port_mapping_the_exported_start_time_tells_which(proc, watch):
    proc.add_vllm(100, network="a", age=50)
    proc.add_vllm(200, network="b", age=40)
    watcher = watch(url=URL)
    assert watcher.server() is None
    watcher.target.answering, watcher.target.answering_started = True, proc.started(200)
    assert watcher.server() == 200


def test_a_container_is_taken_by_its_port_only_while_nothing_says_otherwise(proc, watch, monkeypatch):
    proc.add_vllm(100, "--port", 8001, network="a")
    assert watch(url=URL).server() == 100
    with monkeypatch.context() as pod:
        pod.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        assert (watch(url=URL).server(), watch().server()) == (None, None)
    proc.listen(100, 8001)
    assert watch(url=URL).server() is None


def test_a_remote_url_is_not_matched_with_a_local_server(proc, watch):
    proc.add_vllm(100, "--port", 8001)
    watcher = watch(url="http://gpu-node.invalid:8001")
    watcher.target.answering, watcher.target.answering_started = True, 12345.0
    assert watcher.server() is None and watcher.trouble.state == "off"


def test_an_engines_pid_means_its_server(proc, watch):
    proc.add_vllm(100, workers=1)
    assert watch(pid=102).server() == 100


@pytest.mark.parametrize("url", [URL, None])
def test_after_an_exit_only_a_server_on_the_same_port_is_adopted(proc, watch, url):
    proc.add_vllm(100, "--port", 8001, age=60)
    proc.add_vllm(200, age=30)
    watcher = watch(pid=100, url=url)
    watcher.poll()
    proc.end(101, 100)
    watcher.poll()
    proc.add_vllm(300, "--port", 8002)
    assert watcher.server() is None
    proc.add_vllm(400, "--port", 8001, "--max-model-len", 4096)
    assert watcher.server() == 400


def test_a_pid_that_is_gone_is_no_error_and_no_licence_to_take_another_server(proc, watch):
    proc.add_vllm(200, "--port", 8001)
    watcher = watch(pid=100)
    assert watcher.server() is None and "no process 100" in watcher.trouble.reason
    assert watch(pid=100, url=URL).server() == 200


def test_an_application_started_again_is_known_by_its_command_line(proc, watch):
    proc.add(50, ["supervisord"], age=900)
    proc.add(100, ["python", "app.py"], parent=50, age=60)
    proc.add(110, ["python", "app.py"], parent=50, age=30)
    watcher = watch(pid=100)
    watcher.poll()
    proc.end(100)
    watcher.poll()
    proc.add(120, ["python", "other.py"], parent=50)
    proc.add(130, ["python", "app.py"], parent=1)
    assert watcher.server() is None
    proc.add(140, ["python", "app.py"], parent=50)
    assert watcher.server() == 140


def test_a_launcher_gives_way_to_its_server_under_one_pid_and_may_start_another(proc, watch):
    proc.add(50, ["bash", "loop.sh"], age=20)
    watcher = watch(pid=50)
    assert watcher.roles() == {50: "server"}
    proc.add(60, ["tee", "vllm.log"], parent=50)
    proc.add_vllm(100, parent=50, age=10)
    survey = watcher.poll()
    assert (survey.pid, survey.argv) == (50, serve())
    assert watcher.roles() == {100: "server", 101: "engine"}

    proc.end(101, 100)
    assert watcher.poll().pid is None and watcher.poll().pid is None
    proc.add_vllm(200, parent=50)
    assert watcher.roles() == {200: "server", 201: "engine"}
    assert [each.member.pid for each in watcher.exits] == [101, 100]


@pytest.mark.parametrize("url", [URL, None])
def test_a_launchers_other_server_is_never_taken(proc, watch, url):
    proc.add(50, ["bash", "both.sh"], age=90)
    proc.add_vllm(100 if url else 300, "--port", 8002, parent=50, age=80 if url else 60)
    watcher = watch(pid=50, url=url)
    if url:
        assert watcher.server() == 50
    proc.add_vllm(200, "--port", 8001, parent=50, age=70)
    assert watcher.server() == 200
    proc.end(201, 200)
    assert (watcher.server(), watcher.server()) == (None, None)


def test_docker_run_is_followed_into_its_container(proc, watch):
    proc.add_vllm(200, network="older", age=600)
    proc.add(50, ["docker", "run", "vllm/vllm-openai"], age=5)
    watcher = watch(pid=50)
    assert watcher.server() == 50
    proc.add_vllm(100, network="container")
    assert watcher.server() == 100
