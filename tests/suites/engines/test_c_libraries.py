"""Images with an old glibc, with musl, and with no C library."""

import shutil
import subprocess
from pathlib import Path

import pytest

from harness import OUT_OF_MEMORY
from harness.engines import Container, Image, images, tools
from harness.engines.checks import VARIABLE

GLIBC_FILES = ("libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1")
LOADER = "lib64/ld-linux-x86-64.so.2"
LIBRARIES = "lib/x86_64-linux-gnu"


def compile_probe(folder, *flags):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    subprocess.run(["gcc", "-o", folder / "probe", Path(__file__).with_name("probe.c"), *flags], check=True)
    return {"bin/probe": folder / "probe"}


def against_glibc_2_17():
    root = tools.glibc_2_17()
    return [f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64", f"-L{root}/lib64"]


def glibc_2_17(folder):
    """Laid out as CentOS 7 is."""
    root = tools.glibc_2_17() / "lib64"
    files = {f"lib64/{name}": root / name for name in (*GLIBC_FILES, Path(LOADER).name)}
    libgcc = tools.debian("glibc-2.31") / LIBRARIES / "libgcc_s.so.1"
    return {**files, "lib64/libgcc_s.so.1": libgcc, **compile_probe(folder, *against_glibc_2_17(), "-ldl")}


def glibc_2_31(folder):
    """Laid out as Ubuntu 20.04 is."""
    root = tools.debian("glibc-2.31")
    names = [LOADER, "bin/bash", *(f"{LIBRARIES}/{name}" for name in (*GLIBC_FILES, "libgcc_s.so.1", "libtinfo.so.6"))]
    return {name: root / name for name in names}


def musl(folder):
    root = tools.debian("musl")
    start, loader = root / "usr/lib/x86_64-linux-musl", "lib/ld-musl-x86_64.so.1"
    flags = ["-nostdlib", start / "Scrt1.o", f"-L{start}", "-lc", f"-Wl,--dynamic-linker=/{loader}"]
    return {loader: root / loader, **compile_probe(folder, *flags)}


def no_libc(folder):
    """One static file, and no other: not even /etc."""
    return {"bin/echo": images.busybox()["bin/busybox"]}


@pytest.mark.parametrize("engine", ["docker", "podman"], indirect=True)
@pytest.mark.parametrize(
    ("files", "command"),
    [
        (glibc_2_17, ["probe"]),
        (glibc_2_31, ["bash", "-c", "echo $(echo hello)"]),
        (musl, ["probe"]),
        (no_libc, ["echo", "hello"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_image_starts_and_prints_nothing_extra(engine, tmp_path, files, command):
    result = engine.run(Container(env=VARIABLE, image=Image("libc", files(tmp_path))), *command)
    assert (result.stdout, result.stderr) == ("hello\n", "")


def old_libcuda():
    """The simulated libcuda, which needs a new glibc as it is built, linked against 2.17 as NVIDIA's own is."""
    if not shutil.which("cargo"):
        pytest.skip("needs cargo")
    target = tools.CHECKOUT / "target/old-glibc"
    libgcc = tools.debian("glibc-2.31") / LIBRARIES
    flags = [f"-Clink-arg={flag}" for flag in (*against_glibc_2_17(), f"-L{libgcc}")]
    cargo = ["cargo", "rustc", "--quiet", "--package=gpuslice-sim-cuda", f"--target-dir={target}"]
    subprocess.run([*cargo, "--", "-Cstrip=symbols", *flags], cwd=tools.CHECKOUT, check=True)
    return target / "debug/libsim_cuda.so"


@pytest.mark.xdist_group("old-libcuda")
@pytest.mark.parametrize("files", [glibc_2_17, glibc_2_31])
def test_the_limit_holds_on_an_old_glibc(docker, host, tmp_path, files):
    """Before 2.34, what the limiter calls is spread over libc, libdl and libpthread."""
    shutil.copy(old_libcuda(), next(host.folder.rglob("libcuda.so.1")).resolve())
    image = Image("old", {**files(tmp_path), **compile_probe(tmp_path, *against_glibc_2_17(), "-ldl")})
    assert docker.run(Container(env=VARIABLE, image=image), "probe", "libcuda.so.1").stdout == f"0 {OUT_OF_MEMORY}\n"
