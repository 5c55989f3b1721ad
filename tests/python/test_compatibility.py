"""Whatever has been released stays: see docs/compatibility.md. With TEST_RECORD=1, additions join the records."""

import contextlib
import json
import os
import re
import resource
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
import released

import gpurdma
from gpurdma._native import PREFIX, program

ROOT = Path(__file__).resolve().parents[2]
RECORDS, INCLUDE = ROOT / "tests/compatibility", ROOT / "client-lib/include"
HEADERS = sorted(str(path.relative_to(INCLUDE)) for path in INCLUDE.rglob("*.*"))
CONFIGURATION = """
verbs = no
interfaces = lo
slow-request = 1us
staging-bytes = 4M
peer-timeout = 100s
metrics-listen = 127.0.0.1:0
[tenant all]
max-clients = 99
max-regions = 999
max-pinned-bytes = 9G
max-descriptors = 9999
bandwidth = 99G
"""


def lines_of(record):
    return [line for line in (RECORDS / record).read_text().splitlines() if line and line[0] != "#"]


def lost(recorded, facts):
    return sorted(set(recorded) - set(facts))


def compare(record, facts):
    facts, recorded = set(facts), lines_of(record)
    assert not (gone := lost(recorded, facts)), "released, and no longer true:\n" + "\n".join(gone)
    if os.environ.get("TEST_RECORD"):
        heading = (RECORDS / record).read_text().partition("\n")[0]
        (RECORDS / record).write_text("\n".join([heading, *sorted(facts), ""]))
    assert len(lines_of(record)) > 50


def output_of(*command, **how):
    result = subprocess.run(command, text=True, capture_output=True, **how)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Answers:
    """Gathers the facts of all that gpurdmactl answers."""

    def __init__(self):
        self.facts = set()

    def ask(self, socket, verb, *words, status=0, called=None):
        command = [program("gpurdmactl"), "--socket", socket, "--json", verb, *map(str, words)]
        result = subprocess.run(command, text=True, capture_output=True)
        assert result.returncode == status, result.stdout + result.stderr
        answer = json.loads(result.stdout)
        self.facts.update(released.json_facts(called or verb, answer))
        return answer

    def await_fact(self, fact, socket, *words):
        limit = time.monotonic() + 60
        while fact not in self.facts:
            assert time.monotonic() < limit, f"never seen: {fact}"
            self.ask(socket, *words)


def ask_offline(answers, folder):
    absent = folder / "absent"
    answers.ask(absent, "keygen", folder / "key")
    answers.ask(absent, "rekey", "add", folder / "key")
    answers.ask(absent, "--version")
    answers.ask(absent, "doctor", status=1)
    answers.ask(absent, "status", status=1, called="failure")


def ask_about_copies(answers, near, far, folder):
    client, owner = near.client(job="near", namespace="ours"), far.client(job="far")
    target, own = owner.alloc(1 << 20), client.alloc(1 << 20, device=0)
    token, closed = target.share(), target.share()
    client.publish("name", own.share())
    client.attach(token).copy_from(own).wait()
    revoked = client.attach(closed)
    target.revoke(closed)
    with pytest.raises(gpurdma.GoneError):
        revoked.copy_from(own).wait()
    answers.ask(near.socket, "recent")
    answers.ask(near.socket, "cp", token, folder / "file")
    answers.ask(near.socket, "explain", "gpu:0", token, "--src-piece", 8, "--dst-piece", 8)
    answers.ask(near.socket, "bench", token, "--seconds", 0.001, "--size", "64K")
    answers.ask(near.socket, "calibrate", "--size", "1M")
    answers.await_fact("top.visitors[].job string", far.socket, "top", "--seconds", 0.05)
    return client.attach(token)


def ask_about_a_frozen_peer(answers, near, far, attached):
    os.kill(far.pid, signal.SIGSTOP)
    try:
        attached.copy_from(bytes(attached.nbytes))
        answers.await_fact("transfers.transfers[].path[] string", near.socket, "transfers")
    finally:
        os.kill(far.pid, signal.SIGCONT)


def ask_to_serve(answers, near):
    command = [program("gpurdmactl"), "--socket", near.socket, "--json", "bench", "--serve", "--size", "4K"]
    with subprocess.Popen(command, text=True, stdout=subprocess.PIPE) as server:
        line = server.stdout.readline()
        server.terminate()
    answers.facts.update(released.json_facts("bench", json.loads(line)))


def ask_as_operator(answers, near, configuration):
    configuration.write_text(CONFIGURATION.replace("1us", "2us").replace("4M", "8M"))
    for words in ("reload", "log-level", "drain lo", "undrain lo"):
        answers.ask(near.socket, *words.split())
    near.client()
    answers.ask(near.socket, "kick", max(row["client"] for row in answers.ask(near.socket, "clients")["clients"]))


@pytest.fixture(scope="module")
def scene(cuda, tmp_path_factory):
    """The facts of every verb, and the metrics, from daemons in which no list is empty."""
    answers, folder = Answers(), tmp_path_factory.mktemp("scene")
    (folder / "conf").write_text(CONFIGURATION)
    ask_offline(answers, folder)
    arguments = ["--config", str(folder / "conf")]
    with contextlib.ExitStack() as stack:
        near, far = (stack.enter_context(gpurdma.Daemon("127.0.0.1:0", folder / "key", arguments)) for _ in range(2))
        attached = ask_about_copies(answers, near, far, folder)
        for verb in "status regions names peers rails tenants devices trace topology".split():
            answers.ask(near.socket, verb)
        answers.ask(near.socket, "top", "--seconds", 0.01)
        answers.ask(near.socket, "ping", far.address)
        metrics = "".join(answers.ask(daemon.socket, "metrics")["text"] for daemon in (near, far))
        ask_about_a_frozen_peer(answers, near, far, attached)
        ask_to_serve(answers, near)
        ask_as_operator(answers, near, folder / "conf")
        far.close()
        for verb in ("peers", "topology"):
            answers.await_fact(f"{verb}.peers[].error string", near.socket, verb)
    with gpurdma.Daemon(arguments=["--agent", "off", "--verbs", "no"]) as bare:
        resource.prlimit(bare.pid, resource.RLIMIT_MEMLOCK, (4096, 4096))  # no limit would be null
        for verb in ("devices", "topology", "status"):
            answers.ask(bare.socket, verb)
    return answers.facts, metrics


def test_json_keeps_its_keys_and_types(scene):
    facts, _ = scene
    compare("json.txt", facts)
    listed = output_of(program("gpurdmactl"), "--help").partition("Verbs:\n")[2].partition("\n\n")[0]
    assert not lost(re.findall(r"^  (\S+)", listed, re.MULTILINE), (fact.split()[0] for fact in facts))


def test_metrics_keep_their_names_types_and_labels(scene):
    compare("metrics.txt", released.metric_facts(scene[1]))


def test_python_keeps_its_signatures(daemons, near):
    region = near.alloc(8)
    objects = [daemons[0], region, region[:1], near.endpoint(), gpurdma.Group(near, 0, 1)]
    compare("python.txt", released.python_facts([*objects, gpurdma.Pages([region], [0]), gpurdma.Pieces([region])]))


def test_command_lines_are_still_taken(tmp_path):
    """Status 2 is a mistake in the command line. There is no daemon, so most end with 1."""
    (tmp_path / "empty.conf").touch()
    environment = {**os.environ, "GPURDMA_SOCKET": "absent"}
    commands = [shlex.split(line) for line in lines_of("commands.txt")]
    statuses = [
        subprocess.run([program(name), *words], cwd=tmp_path, env=environment, capture_output=True).returncode
        for name, *words in [*commands, ["gpurdmactl", "status", "--dot"]]
    ]
    assert statuses.pop() == 2 and len(commands) > 30
    assert not [command for command, status in zip(commands, statuses) if status not in (0, 1)]


def test_additions_pass_and_changes_do_not():
    def signature(text):
        return released.signature_facts("f", eval(f"lambda {text}: 0"))

    for later in ("a, b=1, d=2, *, c=2", "a, b=1, c=2", "a, b=1, *, c=2, d=3"):
        assert not lost(signature("a, b=1, *, c=2"), signature(later))
    for later in ("a, b=1", "a, b=2, *, c=2", "a, d=0, b=1, *, c=2", "a, b=1, *, c=2, d", "x, b=1, *, c=2"):
        assert lost(signature("a, b=1, *, c=2"), signature(later))
    old = list(released.json_facts("verb", {"rows": [{"bytes": 1}]}))
    assert not lost(old, released.json_facts("verb", {"rows": [{"bytes": 2, "new": ""}]}))
    for rows in ([{"bytes": 1.5}], [{"bytes": None}], [{"size": 1}], {"bytes": 1}):
        assert lost(old, released.json_facts("verb", {"rows": rows}))


@pytest.mark.parametrize("header", HEADERS)
def test_a_header_compiles_first_and_twice_without_padding(header):
    for_c = header.endswith(".h")
    source = "".join(f"#include <{name}>\n" for name in [header, header, *HEADERS] if name.endswith(".h") or not for_c)
    checks = ["-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{INCLUDE}", "-"]
    output_of("c++", "-std=c++11", "-xc++", *checks, input=source)
    if for_c:
        output_of("cc", "-std=c99", "-Wpadded", "-xc", *checks, input=source)


def exports_of(library):
    listing = output_of("nm", "--dynamic", "--defined-only", PREFIX / "lib" / library)
    return set(re.findall(r"^\w+ [^A] (\w+)", listing, re.MULTILINE))


def test_libraries_export_their_interface_and_no_more():
    declarations = output_of("cc", "-E", "-P", INCLUDE / "gpurdma.h")  # which must work without -I
    assert exports_of("libgpurdma.so") == set(re.findall(r"\b(gpurdma_\w+)\(", declarations))
    assert not re.search(r"\benum \w", declarations), "an enum's size is the compiler's choice; use unsigned"
    if (PREFIX / "lib/libgpurdma-fi.so").exists():
        assert exports_of("libgpurdma-fi.so") == {"fi_prov_ini"}
