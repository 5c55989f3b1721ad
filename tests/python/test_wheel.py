"""Installs as a user would, into fresh virtual environments outside the checkout."""

import importlib.metadata
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import manual
import pytest

import gpurdma
from gpurdma._native import PREFIX

ROOT = Path(__file__).resolve().parents[2]
OURS = ("GPURDMA_", "PYTHON", "LD_LIBRARY_PATH", "MAKE", "MFLAGS", "GIT_")
# Only the installation from git fetches its own setuptools. To pip, this variable's 0 means "do not isolate".
RECENT = any(int(each.version.split(".")[0]) > 70 for each in importlib.metadata.distributions(name="setuptools"))
OWN_SETUPTOOLS = {"PIP_NO_BUILD_ISOLATION": "0"} if RECENT else {}
GPU_COPY = """
import gpurdma, pathlib, re, sys
with gpurdma.Daemon() as daemon, gpurdma.Client() as client:
    region, back = client.alloc(4, device=0), bytearray(4)
    assert "gpu" in region.copy_from(b"wxyz").wait().path
    region.copy_to(back).wait()
    assert back == b"wxyz"
    agent = re.search(r"agent runs as pid (\\d+)", daemon.log)[1]
    for pid in (agent, daemon.pid):
        print(pathlib.Path(f"/proc/{pid}/maps").read_text())
"""


def attempt(*command, folder, **changes):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(OURS)}
    return subprocess.run(command, cwd=folder, env={**environment, **changes}, text=True, capture_output=True)


def run(*command, folder, **changes):
    result = attempt(*command, folder=folder, **changes)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(what, folder, **changes):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", folder=folder)
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", what, folder=folder, **changes)
    return python


def check_the_readme(python, folder):
    (example,) = (block for block in manual.blocks_of("README.md") if block.kind == "python run")
    assert run(python, "-c", example.text, folder=folder) == manual.output_after(example)


def check_the_agent(python, folder):
    maps = run(python, "-c", GPU_COPY, folder=folder, LD_LIBRARY_PATH=str(PREFIX / "tests/cuda"))
    for part in ("bin/gpurdma-agent", "bin/gpurdmad", "lib/libprotobuf-c.so", "lib/libssl.so"):
        assert re.search(f"{re.escape(str(folder))}/venv/.*/gpurdma/native/{part}", maps), part


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder, build = tmp_path_factory.mktemp("dist"), os.path.relpath(PREFIX, ROOT)
    words = (f"BUILD={build}", f"WHEEL_PYTHON={sys.executable}", f"WHEEL_FOLDER={folder}")
    run("make", "wheel", *words, folder=ROOT, **OWN_SETUPTOOLS)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":
        return install(request.getfixturevalue("wheel"), folder), folder
    git = ["git", f"--git-dir={folder}/repo", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", "--bare", "repo", folder=folder)
    for words in (["add", "-A"], ["commit", "--no-gpg-sign", "-m", "The working tree"]):
        run(*git, f"--work-tree={ROOT}", *words, folder=ROOT)
    return install(
        f"git+file://{folder}/repo#subdirectory=client-lib/python", folder, CFLAGS="-O0 -pipe", NVCC=""
    ), folder


def test_what_the_wheel_holds(wheel):
    assert wheel.name.startswith(f"gpurdma-{gpurdma.__version__}-py3-none-linux_")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert b".debug_info" not in archive.read("gpurdma/native/bin/gpurdmad")
    assert {"gpurdma/py.typed", "gpurdma/native/lib/verbs/libibverbs.so.1"} <= set(names)
    assert not [name for name in names if re.search(r"/lib(c|cuda)\.so|lib/libibverbs", name)]
    if Path("/usr/share/doc/libibverbs1/copyright").exists():
        assert {f"gpurdma/native/licenses/{name}" for name in ("libibverbs1.copyright", "GPL-2")} <= set(names)


def test_the_readme_example_and_the_commands_run(installed):
    check_the_readme(*installed)
    python, folder = installed
    run(python.parent / "gpurdmactl", "keygen", "key", folder=folder)
    assert (folder / "key").stat().st_size and "--listen" in run(python.parent / "gpurdmad", "--help", folder=folder)


def test_the_carried_agent_copies(installed, cuda):
    check_the_agent(*installed)


def test_missing_build_packages_come_with_a_remedy(tmp_path):
    command = (sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT / "client-lib/python")
    result = attempt(*command, folder=tmp_path, PKG_CONFIG_LIBDIR=str(tmp_path), PKG_CONFIG_PATH="", **OWN_SETUPTOOLS)
    assert result.returncode and "without libibverbs" in result.stderr, result.stderr
    assert re.search("apt-get install .*libibverbs-dev", result.stderr)
