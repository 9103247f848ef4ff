"""Every launcher starts a job that gives one reply, and any rank's end is the end of all."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from ranked import needs_mpi

pytestmark = needs_mpi
ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = Path(sys.executable).parent
REPLY = ["--raw", "-p", "one two three one two three one", "-n", 16, "--ignore-eos", "-s", 1, "--json"]
ENDLESS = ["--raw", "-p", "one", "--ignore-eos", "-c", 1 << 20, "-q"]
SECRET = {"NORIA_JOB_SECRET": "only for tests"}
PATIENCE = 60  # for anything that should take a moment


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return tiny_gguf("qwen3moe", "Q8_0", context=1 << 20)


@pytest.fixture(scope="module")
def expected(noria, model):
    return tokens(noria("--tp-size", 2, "-m", model, *REPLY, env={"PYTHONPATH": str(ROOT / "cli")}).stdout)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def start():
    """Starts a process, with pipes and in a session of its own, which ends with the test."""
    processes = []

    def run(*command, env=None):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        environment = os.environ | {"PATH": f"{SCRIPTS}:{os.environ['PATH']}"}
        environment |= {name: str(value) for name, value in (env or {}).items()}
        options = {"env": environment, "start_new_session": True, "encoding": "utf-8", "errors": "replace"}
        processes.append(subprocess.Popen([str(item) for item in command], **pipes, **options))
        return processes[-1]

    yield run
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def by_hand(start, noria, port):
    def run(rank, size, *arguments, env=None):
        seat = {"TP_RANK": rank, "TP_SIZE": size, "MASTER_PORT": port}
        return start(*noria.command(*arguments), env=seat | (env or {}))

    return run


def tokens(output):
    return json.loads(output)["token_ids"]


def output_of(process, text=""):
    output, errors = process.communicate(text, timeout=PATIENCE)
    assert process.returncode == 0, errors
    return output


def error_of(process):
    _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode > 0
    assert "Traceback" not in errors
    assert errors.count("error") <= 1, errors
    return errors


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def proc(pid, name):
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    return ""


def started_ranks(process):
    """The launching process, and those of its children that are ranks."""
    children = proc(process.pid, f"task/{process.pid}/children").split()
    return [process.pid, *(int(child) for child in children if "TP_RANK" in proc(child, "environ"))]


def has_ended(pid):
    return not proc(pid, "cmdline")


def shared_files(pid):
    return set(re.findall(r"/dev/shm/\S+", proc(pid, "maps")))


# ---- Launchers ----


def test_the_script_with_drafts_and_streaming(start, model, expected):
    options = ["--pld", "--expert-cache", "200K"]
    assert tokens(output_of(start(ROOT / "scripts/tp_launch.sh", 2, "-m", model, *REPLY, *options))) == expected


def test_variables_set_by_hand(by_hand, model, expected):
    second, first = (by_hand(rank, 2, "-m", model, *REPLY) for rank in (1, 0))
    assert tokens(output_of(first)) == expected
    assert second.communicate(timeout=PATIENCE) == ("", "")
    assert second.returncode == 0


def test_mpiexec(start, noria, model, expected):
    assert tokens(output_of(start("mpiexec", "-n", 2, *noria.command("-m", model, *REPLY)))) == expected


@pytest.mark.skipif(not (SCRIPTS / "torchrun").exists(), reason="needs PyTorch")
def test_torchrun(start, noria, model, expected, port):
    launcher = ["torchrun", "--nproc-per-node", 2, "--master-port", port, "--no-python"]
    assert tokens(output_of(start(*launcher, *noria.command("-m", model, *REPLY)))) == expected


def test_torchruns_variables_while_its_port_is_held(start, noria, model, expected, port):
    seat = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with socket.create_server(("127.0.0.1", port)):
        ranks = [start(*noria.command("-m", model, *REPLY), env=seat | {"RANK": rank}) for rank in (0, 1)]
        assert tokens(output_of(ranks[0])) == expected


def test_the_other_commands(noria, model):
    rows = noria("--tp-size", 3, "bench", "-m", model, "-p", 20, "-n", 4, "-b", "8,32", "-r", 1, "-o", "json").stdout
    assert [row["n_ranks"] for row in json.loads(rows)] == [3] * 4
    one, four = (
        json.loads(noria("perplexity", "-m", model, "-p", "one two " * 50, "--json", "--tp-size", n).stdout)
        for n in (1, 4)
    )
    assert four == pytest.approx(one, rel=0.02)
    plans = [json.loads(noria("info", "-m", model, "--json", "--tp-size", n).stdout)["plan"] for n in (1, 2)]
    assert plans[1]["host"]["weights"] < 0.6 * plans[0]["host"]["weights"]
    assert noria("tokenize", "-m", model, "-p", "one", env={"TP_RANK": "1", "TP_SIZE": "2"}).stdout == ""


def test_the_prompt_cache_serves_its_own_rank_count(noria, model, expected, tmp_path):
    command = ["-m", model, *REPLY, "--prompt-cache", tmp_path / "state"]
    noria("--tp-size", 2, *command)
    again = json.loads(noria("--tp-size", 2, *command).stdout)
    assert (again["token_ids"], again["stats"]["reused_tokens"] > 0) == (expected, True)
    assert "another number of ranks" in noria(*command).stderr


def test_the_rank_with_least_memory_sets_the_window(by_hand, model):
    first = by_hand(0, 2, "-m", model, *REPLY, "-v")
    by_hand(1, 2, "-m", model, *REPLY, "--memory", "200M")
    assert int(re.search(r"window: (\d+)", first.communicate(timeout=PATIENCE)[1])[1]) < 1 << 17
    assert first.returncode == 0


# ---- Mistakes ----


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--nnodes", 2], {}, "need --tp-size"),
        (["--tp-size", 2, "--nnodes", 2], {}, "--master-addr"),
        (["--tp-size", 2, "--node-rank", 1], {}, "below --nnodes"),
        (["--tp-size", 1, "--nnodes", 2], {}, "in all"),
        (["--tp-size", 3], {"TP_RANK": "0", "TP_SIZE": "2"}, "has started 2"),
        ([], {"TP_RANK": "2", "TP_SIZE": "2"}, "TP_RANK must be"),
        ([], {"TP_RANK": "0", "TP_SIZE": "2", "MASTER_ADDR": "host-0.invalid"}, "NORIA_JOB_SECRET"),
    ],
)
def test_wrong_usage(noria, model, arguments, variables, message):
    assert message in noria.error("-m", model, *REPLY, *arguments, env=variables, code=2)


def test_another_model_of_the_same_shape_fails_at_the_start(by_hand, model, tiny_gguf):
    other = tiny_gguf("qwen3moe", "Q8_0", context=1 << 20, seed=1)
    first, second = by_hand(0, 2, "-m", model, *REPLY), by_hand(1, 2, "-m", other, *REPLY)
    assert f"rank 1 has another model ({other})" in error_of(first)
    assert error_of(second) == ""


def test_another_ranks_error_is_told_by_rank_0(by_hand, model):
    first, second = by_hand(0, 2, "-m", model, *REPLY), by_hand(1, 2, "-m", "absent.gguf", *REPLY)
    assert re.search("rank 1: .*absent.gguf", error_of(first))
    assert error_of(second) == ""


def test_ranks_that_disagree_about_their_number(by_hand, model):
    first, second = by_hand(0, 2, "-m", model, *REPLY), by_hand(1, 3, "-m", model, *REPLY)
    assert "one of 3 ranks" in error_of(first)
    error_of(second)


def test_a_busy_meeting_point_and_a_rank_that_never_comes(by_hand, model):
    rivals = [by_hand(0, 3, "-m", model, *REPLY, env={"NORIA_RANK_TIMEOUT": 3}) for _ in range(2)]
    errors = "".join(map(error_of, rivals))
    assert "Address already in use" in errors
    assert "did not arrive within 3 s: 1, 2" in errors
    assert "rank 0 was not at" in error_of(by_hand(1, 2, "-m", model, *REPLY, env={"NORIA_RANK_TIMEOUT": 0.1}))


# ---- Deaths and pauses ----


def reach(phase, process, size):
    """Waits until the job is in that phase, and returns its processes."""
    ranks = wait_until(lambda: len(found := started_ranks(process)) == size and found)
    if phase == "load":  # the files are unlinked once MPI has started
        wait_until(lambda: all(re.search(r"mpich_shm.*deleted", proc(pid, "maps")) for pid in ranks))
    if phase == "decode":
        assert process.stdout.read(1)
    return ranks


@pytest.mark.parametrize(
    ("phase", "size", "victim"),
    [("connect", 2, 1), ("connect", 3, 0), ("load", 3, 1), ("load", 2, 0), ("decode", 4, 2), ("decode", 2, 0)],
)
def test_a_death_ends_every_rank_and_leaves_nothing(start, noria, model, phase, size, victim):
    process = start(*noria.command("--tp-size", size, "-m", model, *ENDLESS), env={"NORIA_RANK_TIMEOUT": 1000})
    ranks = reach(phase, process, size)
    files = set().union(*map(shared_files, ranks))
    os.kill(ranks[victim], signal.SIGKILL)
    if victim:
        assert f"rank {victim} has died" in error_of(process)
    wait_until(lambda: all(map(has_ended, ranks)))
    assert not any(map(os.path.exists, files))


def test_the_death_of_rank_0_ends_ranks_that_it_did_not_start(by_hand, model):
    first, *others = (by_hand(rank, 3, "-m", model, *ENDLESS) for rank in range(3))
    assert first.stdout.read(1)
    first.kill()
    for process in others:
        error_of(process)


@pytest.mark.parametrize("phase", ["connect", "load", "decode"])
def test_a_pause_times_out(start, noria, model, phase):
    process = start(*noria.command("--tp-size", 2, "-m", model, *ENDLESS), env={"NORIA_RANK_TIMEOUT": 3})
    ranks = reach(phase, process, 2)
    os.kill(ranks[1], signal.SIGSTOP)
    assert re.search("rank 1 has not answered for 3 s|did not arrive within 3 s: 1", error_of(process))
    wait_until(lambda: has_ended(ranks[1]))


def test_a_pause_of_rank_0_times_out_too(by_hand, model):
    first, second = (by_hand(rank, 2, "-m", model, *ENDLESS, env={"NORIA_RANK_TIMEOUT": 4}) for rank in range(2))
    assert first.stdout.read(1)
    first.send_signal(signal.SIGSTOP)
    error_of(second)
    first.send_signal(signal.SIGCONT)
    assert "rank 0 has not answered for 4 s" in error_of(first)


def test_a_chat_sleeps_while_idle_and_outlasts_the_time_out_and_ctrl_z(start, noria, model):
    def ticks():
        return sum(int(count) for pid in ranks for count in proc(pid, "stat").rpartition(")")[2].split()[11:13])

    command = noria.command("--tp-size", 2, "-m", model, "-i", "-n", 4, "--json")
    process = start(*command, env={"NORIA_RANK_TIMEOUT": 3})
    print("one", file=process.stdin, flush=True)
    assert tokens(process.stdout.readline())
    ranks = started_ranks(process)
    listening = subprocess.run(["cat", "/proc/net/tcp", "/proc/net/tcp6"], capture_output=True, text=True).stdout
    sockets = {os.readlink(link) for pid in ranks for link in Path(f"/proc/{pid}/fd").iterdir()}
    assert not sockets & {f"socket:[{line.split()[9]}]" for line in listening.splitlines()}

    before = ticks()
    time.sleep(4)
    assert ticks() - before < os.sysconf("SC_CLK_TCK")  # polling would take four seconds
    os.killpg(process.pid, signal.SIGSTOP)
    time.sleep(3.5)
    os.killpg(process.pid, signal.SIGCONT)
    assert tokens(output_of(process, "two\n"))


def test_ctrl_c_ends_the_job(start, noria, model):
    process = start(*noria.command("--tp-size", 2, "-m", model, *ENDLESS))
    ranks = reach("decode", process, 2)
    os.killpg(process.pid, signal.SIGINT)
    assert "error" not in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode in (130, -signal.SIGINT)
    wait_until(lambda: has_ended(ranks[1]))


# ---- Two hosts ----

ADDRESSES = ["10.77.0.1", "10.77.0.2"]


@pytest.fixture(scope="module")
def hosts():
    """The commands that run another on each of two network namespaces, which a veth pair joins."""
    names = [f"noria-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces")
    lines = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for name, address in zip(names, ADDRESSES, strict=True):
        lines += [
            f"-n {name} {line}" for line in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for line in lines:
            subprocess.run(["ip", *line.split()], check=True)
        for name in names:
            wait_until(
                lambda name=name: b"state UP" in subprocess.check_output(["ip", "-n", name, "link", "show", "wire"])
            )
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.fixture
def on_host(start, hosts, model, port):
    def run(index, size, *arguments, env=SECRET):
        place = ["--nnodes", 2, "--node-rank", index, "--master-addr", ADDRESSES[0], "--master-port", port]
        return start(*hosts[index], ROOT / "scripts/tp_launch.sh", size, *place, "-m", model, *arguments, env=env)

    return run


def bytes_sent(host):
    return int(subprocess.check_output([*host, "cat", "/sys/class/net/wire/statistics/tx_bytes"]))


@pytest.mark.parametrize("size", [2, 3])
def test_two_hosts_give_one_hosts_reply_over_tcp(on_host, hosts, noria, model, size):
    before = bytes_sent(hosts[1])
    first, second = (on_host(index, size, *REPLY) for index in range(2))
    assert tokens(output_of(first)) == tokens(noria("--tp-size", size, "-m", model, *REPLY).stdout)
    assert output_of(second) == ""
    assert bytes_sent(hosts[1]) - before > 50_000


def test_a_wrong_secret_or_a_busy_port_leaves_the_job_waiting(on_host, expected):
    first = on_host(0, 2, *REPLY)
    assert "another NORIA_JOB_SECRET" in error_of(on_host(1, 2, *REPLY, env={"NORIA_JOB_SECRET": "wrong"}))
    assert "Address already in use" in error_of(on_host(0, 2, *REPLY))
    on_host(1, 2, *REPLY)
    assert tokens(output_of(first)) == expected


@pytest.mark.parametrize("victim", [0, 1])
def test_the_death_of_a_host_is_told_on_the_other(on_host, victim):
    processes = [on_host(index, 2, *ENDLESS) for index in range(2)]
    assert processes[0].stdout.read(1)
    processes[victim].kill()
    assert f"rank {victim} has died" in error_of(processes[1 - victim])
