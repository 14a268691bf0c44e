"""Small C programs for a container, and the host's libraries that tests preload."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

CUDA = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static void *cuda;
#define CALL(name, ...) ((int (*)())dlsym(cuda, #name))(__VA_ARGS__)

static void start_cuda(int flags) {
    void *context;
    cuda = dlopen("libcuda.so.1", flags);
    if (!cuda || CALL(cuInit, 0) || CALL(cuDevicePrimaryCtxRetain, &context, 0) || CALL(cuCtxSetCurrent, context))
        exit(3);
}
"""


def need(program: str) -> str:
    return shutil.which(program) or pytest.skip(f"needs {program}")


def build(output: Path, source: str, *options: object) -> Path:
    output.parent.mkdir(parents=True, exist_ok=True)
    command = [need("cc"), "-std=gnu11", "-o", output, "-xc", "-", "-xnone", *options]
    subprocess.run([str(word) for word in command], input=source, text=True, check=True)
    return output


def library(name: str, variable: str = "") -> Path:
    """One of the host's libraries, or the file that `variable` names."""
    if named := os.environ.get(variable):
        return Path(named).resolve()
    listing = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True, check=True).stdout
    if not (listed := re.search(rf"x86-64.* => (\S+/{re.escape(name)})$", listing, re.MULTILINE)):
        pytest.skip(f"needs {name}" + (f", or its path in {variable}" if variable else ""))
    return Path(listed[1])
