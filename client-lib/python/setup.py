"""Builds the C parts with the repository's make, and puts them and their libraries into the wheel.

GPURDMA_BUILD names a build folder to use. CFLAGS, CUDA_HOME and NVCC reach make."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ["make", "cc", "strip", "ldd", "pkg-config", "protoc-c"]
MODULES = "libibverbs librdmacm libevent libprotobuf-c openssl jansson inih hwloc libsystemd".split()
OF_THE_SYSTEM = re.compile(r"lib(c|m|dl|rt|pthread|resolv|cuda|gpurdma)\.so")
VERBS = re.compile(r"lib(ibverbs|rdmacm|nl-)")


def version() -> str:
    if not (ROOT / "proto/basics.h").exists():
        raise SystemExit("gpurdma builds only inside its repository; install a wheel, or from a git URL")
    return re.findall(r'#define GPURDMA_VERSION "(.+)"', (ROOT / "proto/basics.h").read_text())[0]


def remedy() -> str:
    packages = re.findall(r'\[build\]="([^"]+)"', (ROOT / "scripts/install-deps").read_text())[0]
    return f"On Debian or Ubuntu, run: apt-get install {' '.join(packages.split())}"


def check_requirements() -> None:
    missing = [tool for tool in TOOLS if not shutil.which(tool)]
    if "pkg-config" not in missing:
        missing += [module for module in MODULES if subprocess.run(["pkg-config", "--exists", module]).returncode]
    if missing:
        raise SystemExit(f"gpurdma cannot be built without {', '.join(missing)}.\n{remedy()}")


def make(build: Path) -> None:
    """Another compiler's new warnings must not stop an installation."""
    environment = {"CFLAGS": "-O2 -Wno-error", **os.environ, "MAKEFLAGS": ""}
    folder = build.relative_to(ROOT) if build.is_relative_to(ROOT) else build  # as make's dependency files spell it
    command = ["make", "-C", str(ROOT), f"-j{len(os.sched_getaffinity(0))}", f"BUILD={folder}", "wheel-parts"]
    if subprocess.run(command, env=environment).returncode:
        raise SystemExit(f"gpurdma's C parts did not build; see above. A package may be missing.\n{remedy()}")


def libraries_of(files: list[Path]) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    listing = subprocess.check_output(["ldd", *files], text=True, env=environment)
    return {name: path for name, path in re.findall(r"(\S+) => (/.*) \(0x", listing) if not OF_THE_SYSTEM.match(name)}


def debian_packages(libraries: list[Path]) -> dict[Path, str]:
    """dpkg may know a file under /lib or under /usr/lib."""
    if not shutil.which("dpkg-query"):
        return {}
    paths = [spelling for library in libraries for spelling in {str(library), str(library).removeprefix("/usr")}]
    listing = subprocess.run(["dpkg-query", "--search", *paths], capture_output=True, text=True).stdout
    owners = re.findall(r"^([a-z0-9][a-z0-9.+-]+)\S*: (/.*)$", listing, re.MULTILINE)
    return {Path(path).resolve(): package for package, path in owners}


def carry_licence(library: Path, package: str | None, folder: Path) -> None:
    """A copyright file refers to the common licences rather than quoting them."""
    notice = Path(f"/usr/share/doc/{package}/copyright")
    if not package or not notice.is_file():
        print(f"warning: found no licence text for {library}; add it before you pass this wheel on")
        return
    shutil.copyfile(notice, folder / f"{package}.copyright")
    for name in re.findall(rb"/usr/share/common-licenses/([\w.+-]*\w)", notice.read_bytes()):
        if (text := Path("/usr/share/common-licenses", name.decode())).is_file():
            shutil.copyfile(text, folder / text.name)


def carry(build: Path, native: Path) -> None:
    parts = ["lib/libgpurdma.so.0", "bin/gpurdmad", "bin/gpurdmactl"]
    if (build / "bin/gpurdma-agent").exists():
        parts.append("bin/gpurdma-agent")
    else:
        print("warning: there is no CUDA Toolkit, so this wheel takes host memory only; set CUDA_HOME")
    for folder in ("bin", "lib/verbs", "licenses"):
        (native / folder).mkdir(parents=True, exist_ok=True)
    for part in parts:
        subprocess.run(["strip", "--strip-unneeded", "-o", native / part, build / part], check=True)
    libraries = libraries_of([build / part for part in parts])
    for name, path in libraries.items():
        folder = native / ("lib/verbs" if VERBS.match(name) else "lib")
        subprocess.run(["strip", "--strip-unneeded", "-o", folder / name, path], check=True)
    files = [Path(path).resolve() for path in libraries.values()]
    packages = debian_packages(files)
    for file in files:
        carry_licence(file, packages.get(file), native / "licenses")


class BuildWithNative(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return
        check_requirements()
        super().run()
        with tempfile.TemporaryDirectory() as scratch:
            build = ROOT / os.environ.get("GPURDMA_BUILD", scratch)
            make(build)
            carry(build, Path(self.build_lib) / "gpurdma/native")


class ForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class WithBinaries(Distribution):
    def has_ext_modules(self) -> bool:
        return True


with tempfile.TemporaryDirectory() as work:
    setup(
        version=version(),
        distclass=WithBinaries,
        cmdclass={"build_py": BuildWithNative, "bdist_wheel": ForAnyPython},
        options={"build": {"build_base": work}, "egg_info": {"egg_base": work}},
    )
