"""Links an object file into a C program, and runs it."""

import itertools
import shutil
import subprocess

import numpy as np

from support import unavailable

TOOLS = {"cpu": ("cc", []), "cpu:arm64": ("aarch64-linux-gnu-gcc", ["qemu-aarch64"])}
TOOLS["cpu:arm64-dotprod"] = TOOLS["cpu:arm64"]
_START = """
#include <stdio.h>
#include <stdlib.h>
#include "tuner_{name}.h"
static void *take(size_t size) {{
    void *data = malloc(size + 1);
    if (fread(data, 1, size, stdin) != size) abort();
    return data;
}}
int main(void) {{
"""


def run_in_c(folder, library, calls, target="cpu", threads=3, emulated="max"):
    """Each call is a function and its lengths and arrays, which are changed in place. Returns the statuses."""
    compiler, emulator = TOOLS[target]
    for tool in (compiler, *emulator):
        if not shutil.which(tool):
            unavailable(f"{tool} is not installed")
    lines, given = (
        [_START.format(name=library)],
        [array for _, arrays in calls for array in arrays if not isinstance(array, int)],
    )
    for function, arguments in calls:
        arrays, numbers = [array for array in arguments if not isinstance(array, int)], itertools.count()
        lines += ["{", *(f"void *a{n} = take({array.nbytes});" for n, array in enumerate(arrays))]
        passed = [x if isinstance(x, int) else f"a{next(numbers)}" for x in arguments] + [threads] * (
            threads is not None
        )
        lines.append(f'fprintf(stderr, "%d ", tuner_{function}({", ".join(map(str, passed))}));')
        lines += [*(f"fwrite(a{n}, 1, {array.nbytes}, stdout);" for n, array in enumerate(arrays)), "}"]
    (folder / "main.c").write_text("\n".join([*lines, "return 0; }"]))
    words = ["-Wall", "-Wextra", "-Werror", "-std=c99", "main.c", f"tuner_{library}.o", "-lm", "-pthread"]
    subprocess.run([compiler, *words, *["-static"] * bool(emulator)], cwd=folder, check=True)
    data = b"".join(array.tobytes() for array in given)
    command = [*map(shutil.which, emulator), *["-cpu", emulated] * bool(emulator), "./a.out"]
    result = subprocess.run(command, cwd=folder, input=data, capture_output=True, check=True, env={}, timeout=120)
    for array, end in zip(given, np.cumsum([array.nbytes for array in given]), strict=True):
        array[...] = np.frombuffer(result.stdout[end - array.nbytes : end], array.dtype).reshape(array.shape)
    return list(map(int, result.stderr.split()))
