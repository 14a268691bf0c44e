"""The driver is found wherever a host keeps it, and wherever a program looks for it."""

import shutil

import pytest

from harness import BIN, OUT_OF_MEMORY, GiB, driver_files, oci
from harness.driver_files import USUAL, VERSION
from harness.programs import CUDA, build, need

TAKES = """int main() {
    size_t block;
    start_cuda(RTLD_NOW);
    printf("%d %d", CALL(cuMemAlloc_v2, &block, (size_t)1 << 20), CALL(cuMemAlloc_v2, &block, (size_t)2 << 30));
}"""


def test_a_program_built_with_address_sanitizer_runs_and_is_limited(machine):
    bundle = machine.bundle(memory="1Gi")
    bundle.add_program(build(machine.folder / "program", CUDA + TAKES, "-fsanitize=address", "-ldl"))
    # CUDA needs the first of these under any limiter or none.
    oci.set_variables(bundle, ASAN_OPTIONS="protect_shadow_gap=0:detect_leaks=0")

    assert bundle.run("program").stdout == f"0 {OUT_OF_MEMORY}"


def test_address_sanitizer_still_finds_a_fault(machine):
    source = "#include <stdlib.h>\nint main(int count) { return ((char *)malloc(1))[count]; }"
    program = build(machine.folder / "program", source, "-fsanitize=address")

    assert "heap-buffer-overflow" in machine.gpuslice("run", "--memory", "1Gi", "--", program, check=False).stderr


def test_gcc_links_the_driver_in_an_image(machine):
    bundle = machine.bundle(memory="1Gi")
    for program in ("sh", "gcc", "as", "ld"):
        bundle.add_program(need(program))
    ask = [need("gcc"), "-print-libgcc-file-name"]
    parts = machine.call(ask).stdout.strip().rpartition("/")[0]
    for folder in (parts, parts.replace("/lib/", "/libexec/")):
        if machine.call(["test", "-d", folder], check=False).returncode == 0:
            oci.bind(bundle, folder, folder, "ro")
    bundle.add_file(bundle.rootfs / "bin/gcc", "/usr/bin/gcc")
    source = "int cuInit(int), nvmlInit_v2(void); int start(void) { return cuInit(0) + nvmlInit_v2(); }"
    build(bundle.rootfs / "uses.o", source, "-c", "-fPIC")

    bundle.run("gcc", "-shared", "-nostdlib", "-Wl,-z,defs", "/uses.o", "-o", "/uses.so", "-lcuda", "-lnvidia-ml")

    needed = machine.call([need("readelf"), "-d", bundle.rootfs / "uses.so"]).stdout
    assert "libcuda.so" in needed and "libnvidia-ml.so" in needed


@pytest.mark.simulated("a real host has the driver as it has it")
def test_gcc_links_the_driver_under_gpuslice_run(machine):
    source = driver_files.write(machine.folder / "uses.c", "int cuInit(int); int main() { return cuInit(0); }")
    script = f"{need('gcc')} {source} -o {machine.folder}/uses -lcuda && {machine.folder}/uses && echo ran"

    assert machine.gpuslice("run", "--memory", "1Gi", "--", "sh", "-c", script).stdout == "ran\n"


@pytest.mark.simulated("it knows the driver's version")
@pytest.mark.parametrize("folder", [USUAL, "usr/lib64"])
def test_the_usual_folder_has_the_toolkits_names(machine, folder):
    bundle = machine.bundle(memory="1Gi")
    bundle.add_program("ls")
    if folder != USUAL:
        (bundle.rootfs / "usr").mkdir(exist_ok=True)
        (bundle.rootfs / "lib/x86_64-linux-gnu").rename(bundle.rootfs / folder)
        oci.set_variables(bundle, LD_LIBRARY_PATH=f"/{folder}")
    paths = [f"/{folder}/lib{name}.so{end}" for name in ("cuda", "nvidia-ml") for end in ("", ".1", f".{VERSION}")]

    assert sorted(bundle.run("ls", "-L", *paths).stdout.split()) == sorted(paths)


def on_host(machine, mounts, *command):
    """Runs a command where the simulated nodes are in /dev, after a script that makes more mounts."""
    nodes = machine.folder / "nodes"
    machine.call(
        ["sh", "-c", f"mkdir {nodes}; cp -a /dev/null /dev/zero /dev/full {machine.folder}/driver/dev/* {nodes}"]
    )
    script = f'set -e; mount --bind {nodes} /dev; {mounts}; exec "$@"'
    return machine.call([need("unshare"), "--mount", "sh", "-c", script, "sh", *command], check=False)


@pytest.mark.simulated("it moves the driver")
@pytest.mark.parametrize(
    ("top", "libraries", "share", "is_configured"),
    [
        ("/home/kubernetes/bin/nvidia", "lib64", ".", False),
        ("/home/kubernetes/bin/nvidia", "lib64", ".", True),
        ("/run/opengl-driver", "lib", "share", False),
    ],
    ids=["GKE", "GKE-by-driver_root", "NixOS"],
)
def test_libraries_are_found_apart_from_the_nodes(machine, top, libraries, share, is_configured):
    # The simulated libraries find their kernel by their own place, so these are links, as on NixOS.
    layout = machine.folder / "layout"
    (layout / libraries).mkdir(parents=True)
    for library in driver_files.libraries(machine).iterdir():
        (layout / libraries / library.name).symlink_to(library)
    driver_files.complete(machine, layout / libraries, layout / share)
    bundle = machine.bundle(memory="2Gi")
    for program in ("sh", "cat"):
        bundle.add_program(program)
    oci.set_variables(bundle, NVIDIA_DRIVER_CAPABILITIES="all")
    bundle.write("sh", "-c", "workload 'context 0' info && cat /etc/vulkan/icd.d/nvidia_icd.json")
    lines = [line for line in machine.config.read_text().splitlines() if not line.startswith("driver_root")]
    machine.config.write_text("\n".join([*lines, f'driver_root = "{top}"' * is_configured]))
    # The executables may lie in a folder that is about to be covered.
    for name in ("gpuslice-runtime", "gpuslice-hook"):
        shutil.copy(BIN / name, machine.folder)
    bundle.runtime = machine.folder / "gpuslice-runtime"
    mounts = f"mount -t tmpfs none /{top.split('/')[1]}; mkdir -p {top}; mount --bind {layout} {top}"

    result = on_host(machine, mounts, *bundle.command("run", "--bundle", bundle.path, bundle.id))

    assert result.returncode == 0, result.stderr
    assert f'"total":{2 * GiB}' in result.stdout and "libGLX_nvidia.so.0" in result.stdout


@pytest.mark.simulated("it takes the driver's nodes away")
def test_wsl2_is_refused_by_name(machine):
    nodes = oci.driver_root(machine) / "dev"
    shutil.rmtree(nodes)
    nodes.mkdir()
    (nodes / "dxg").symlink_to("/dev/null")

    assert "this host is WSL2" in machine.refusal(memory="1Gi")
    assert "this host is WSL2" in machine.gpuslice("doctor", check=False).stdout
