"""Takes every example from the manual itself, and runs it or checks it. The Python ones are in test_examples.py."""

import contextlib
import functools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import manual
import pytest
from manual import PAGES, ROOT

from gpurdma._native import PREFIX, program

INCLUDE = ROOT / "client-lib/include"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
SESSIONS = sorted({block.page for block in manual.blocks("sh run")})
OWN_NETWORK = ["unshare", "-Urn", "sh", "-ec", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up; exec "$@"', "-"]
NEXT_BLOCK = "=== the block of line"
EXAMPLE_OF_THE_MAN_PAGE = manual.Block(
    "docs/man/gpurdma.3.scd", 0, "c fragment", manual.blocks_of("docs/man/gpurdma.3.scd")[-1].text
)


def run(*command, **how):
    result = subprocess.run(command, text=True, capture_output=True, **how)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_block_has_a_class():
    for page in PAGES:
        assert "```" not in manual.prose_of(page), f"{page} has a fence that is not closed"
        blocks = manual.blocks_of(page)
        for before, block in zip([None, *blocks], blocks):
            assert block.kind in manual.CLASSES, f"{block}: begin it with one of {sorted(manual.CLASSES)}"
            assert block.kind != "text output" or (before and "run" in before.kind), f"{block} follows no run"
            if block.kind.endswith("file"):
                users = [later.text for later in blocks if later.line > block.line]
                assert any(file_name(block) in text for text in users), f"{block} is never used"


def test_no_link_is_dead_and_the_index_is_whole():
    pages = [*PAGES, "tests/cuda/README.md"]
    assert not [(page, link) for page in pages for link in manual.links_of(page) if not manual.is_alive(page, link)]
    index = manual.prose_of("README.md").partition("## Manual")[2]
    assert not [page for page in PAGES[1:] if f"({page})" not in index]


# Sessions: a page's blocks run in order, in one shell.


def file_name(block):
    return re.match(r"(?:/\*|#) (\S+)", block.text)[1]


def script_of(blocks):
    lines = ["set -eo pipefail", f'cc() {{ command cc {" ".join(WARNINGS)} "$@"; }}']
    for block in blocks:
        if block.kind.endswith("file"):
            lines.append(f"printf %s {shlex.quote(block.text)} >{file_name(block)}")
        else:  # set -e overlooks a failure before an &&
            lines += [f"echo {NEXT_BLOCK} {block.line}", block.text, "(exit $?)"]
    return "\n".join(lines)


def run_session(script):
    """In a network of its own, since the manual names its ports, and in a stand-in for the source's top folder."""
    with tempfile.TemporaryDirectory() as top, tempfile.TemporaryFile("w+") as output:
        Path(top, "build").symlink_to(PREFIX.resolve())
        Path(top, "client-lib").symlink_to(ROOT / "client-lib")
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = {**os.environ, "PATH": path, "TMPDIR": top, "GPURDMA_SOCKET": f"{top}/absent"}
        how = {"cwd": top, "env": environment, "stdout": output, "stderr": output, "start_new_session": True}
        shell = subprocess.Popen(
            ["timeout", "300", *OWN_NETWORK, "bash", "-c", script], stdin=subprocess.DEVNULL, **how
        )
        status = shell.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        output.seek(0)
        return status, output.read()


@pytest.fixture(scope="module")
def own_network():
    if subprocess.run([*OWN_NETWORK, "true"], capture_output=True).returncode:
        pytest.skip("this machine gives no network namespace")


@pytest.mark.parametrize("page", SESSIONS)
def test_runs(page, own_network, request):
    gpu = (PREFIX / "tests/cuda/libcuda.so.1").exists()
    kinds = ("sh run", "c file", "python file", *(["sh run gpu"] if gpu else []))
    blocks = [block for block in manual.blocks(*kinds) if block.page == page]
    status, printed = run_session(script_of(blocks))
    assert status == 0, printed
    for block in blocks:
        if promised := manual.output_after(block):
            own = printed.split(f"{NEXT_BLOCK} {block.line}\n")[1].split(NEXT_BLOCK)[0]
            assert manual.shows(own, promised), f"{block} printed:\n{own}"
    if any(block.page == page for block in manual.blocks("sh run gpu")):
        request.getfixturevalue("cuda")  # or else a part was left out, which is a skip


# What cannot run here is compiled, or compared with what the programs take.


def compile_fragment(block, *compiler):
    body = block.text if "__global__" in block.text else f"void example(void) {{\n{block.text}}}\n"
    run(*compiler, f"-I{INCLUDE}", "-include", Path(__file__).with_name("fragments.h"), "-", input=body)


@pytest.mark.parametrize("block", [*manual.blocks("c fragment"), EXAMPLE_OF_THE_MAN_PAGE], ids=str)
def test_only_compiles_as_c(block):
    compile_fragment(block, "cc", "-fsyntax-only", *WARNINGS, "-Wno-unused", "-xc")


@pytest.mark.parametrize("block", manual.blocks("cuda fragment"), ids=str)
def test_only_compiles_as_cuda(block, tmp_path):
    if not (nvcc := shutil.which("nvcc") or shutil.which(f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc")):
        pytest.skip("there is no nvcc")
    compile_fragment(block, nvcc, "-ptx", "-arch=sm_80", "-Werror=all-warnings", "-o", tmp_path / "ptx", "-x", "cu")


@pytest.mark.parametrize("block", manual.blocks("ini config"), ids=str)
def test_only_checks_as_configuration(block, tmp_path):
    run(program("gpurdmactl"), "keygen", tmp_path / "cluster.key")
    (tmp_path / "conf").write_text(block.text.replace("/etc/gpurdma", str(tmp_path)))
    run(program("gpurdmad"), "--check-config", tmp_path / "conf")


@functools.cache
def help_of(name):
    return run(program(name), "--help")


def mistakes_for_gpurdmactl(words):
    text = help_of("gpurdmactl")
    verbs = re.findall(r"^  ([a-z][\w-]*)", text, re.MULTILINE)
    plain = [word for before, word in zip(["", *words], words) if word[0] != "-" and before != "--socket"]
    verb = plain[0] if plain else "status"
    known = " ".join(re.findall(rf"^Options(?: of {re.escape(verb)})?:\n(.*?)\n\n", text, re.MULTILINE | re.DOTALL))
    return [verb] * (verb not in verbs) + unknown_options(words, known)


def unknown_options(words, text):
    return [word for word in words if word.startswith("--") and word not in re.findall(r"--[\w-]+", text)]


@functools.cache
def make_rules():
    return "\n".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("[!b]*/**/*.mk")])


def mistakes_for_make(words):
    targets = " ".join(re.findall(r"^\.PHONY:(.*)", make_rules(), re.MULTILINE)).split()
    return [word for word in words if re.fullmatch(r"[a-z][a-z-]*", word) and word not in targets]


def is_missing(word):
    """A path in the source, or one of the products of plain make."""
    if match := re.fullmatch(r"build/((bin|lib)/[\w.-]+)", word):
        return not (PREFIX / match[1]).exists() and not re.search("agent|-fi", word)
    in_source = re.fullmatch(r"(\./)?(scripts|tests|client-lib|daemon|proto|gpu-agent|systemd|docs)/[\w./-]*", word)
    return bool(in_source) and not (ROOT / word).exists() and "NAME" not in word


def mistakes_in_command(words):
    mistakes = [word for word in words if is_missing(word)]
    while words and (words[0] in ("sudo", "-u") or re.match(r"\w+=", words[0])):
        words = words[2:] if words[0] == "-u" else words[1:]
    checks = {
        "gpurdmactl": mistakes_for_gpurdmactl,
        "gpurdmad": lambda rest: unknown_options(rest, help_of("gpurdmad")),
        "make": mistakes_for_make,
    }
    check = checks.get(Path(words[0]).name) if words else None
    return mistakes + (check(words[1:]) if check else [])


def mistakes_in(script):
    """Nothing is run, so it may be a synopsis with [brackets]."""
    plain = re.sub(r"""(^|\s)#.*|"[^"\n]*"|'[^'\n]*'|[][]""", " ", script)
    return [mistake for command in re.split(r"\n|&|;| \| ", plain) for mistake in mistakes_in_command(command.split())]


@pytest.mark.parametrize("block", manual.blocks("sh check"), ids=str)
def test_only_checks_as_commands(block):
    run("bash", "-n", input=block.text)
    assert not mistakes_in(block.text)


def test_names_and_commands_in_the_prose_exist():
    sources = [
        *INCLUDE.rglob("*.*"),
        ROOT / "client-lib/gpurdma.map",
        ROOT / "tests/compatibility/metrics.txt",
        *ROOT.glob("scripts/*"),
    ]
    sources += [
        path for kind in ("c", "py") for top in ("client-lib", "daemon") for path in ROOT.glob(f"{top}/**/*.{kind}")
    ]
    known = set(re.findall(r"(?i)\bgpurdma_\w+", " ".join(path.read_text() for path in sources if path.is_file())))
    mistakes = []
    for page in PAGES:
        for span in re.findall(r"`([^`]+)`", manual.prose_of(page)):
            names = re.findall(r"(?i)\bgpurdma_\w*[a-z0-9]\b", span)
            mistakes += [(page, word) for word in (*set(names) - known, *mistakes_in(span.replace("\n", " ")))]
    assert not mistakes


def test_the_table_of_paths_names_tests_that_exist():
    programs = {"vm_" * (path.parent.name == "vm") + path.stem for path in ROOT.glob("tests/*/*_test.c")}
    named = set(re.findall(r"`(\w+_test)`", manual.prose_of("docs/hardware.md")))
    assert named - programs == {"python_test"}


def test_the_checks_find_mistakes(own_network):
    wrong = "sudo -u x gpurdmad --port 1 && gpurdmactl stats; A=1 build/bin/gpurdmactl cp --dot\nmake dep scripts/none"
    assert mistakes_in(wrong) == ["--port", "stats", "--dot", "scripts/none", "dep"]
    assert manual.is_alive("docs/api.md", "../README.md#manual")
    assert not any(manual.is_alive("docs/api.md", link) for link in ("none.md", "#none", "../README.md#none"))
    assert manual.shows("a 1\nb\nc\n", "a ...\nc\n") and not manual.shows("a\nb\n", "b\na\n")
    with pytest.raises(AssertionError, match="too few arguments"):
        test_only_compiles_as_c(manual.Block("", 1, "c fragment", "gpurdma_wait(client, request);\n"))
    assert run_session(script_of([manual.Block("", 1, "sh run", "false && true\n")]))[0] == 1
