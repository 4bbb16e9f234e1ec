"""Finds and describes OpenCL devices."""

import pyopencl as cl

from tuner.backends.opencl.exact import Gap
from tuner.backends.runtime import inherited_driver
from tuner.backends.runtime.device import Device, GroupLimits
from tuner.errors import ArgumentError, DeviceError

NO_DRIVER = (
    "no OpenCL device was found; install your GPU's driver, or PoCL to run on the CPU "
    "(Debian and Ubuntu: apt-get install pocl-opencl-icd)"
)


def list_devices() -> list[cl.Device]:
    """Every device that can build kernels, in the order that `opencl:N` counts them."""
    inherited_driver.is_started = True
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    devices = []
    for platform in platforms:
        try:
            devices += [d for d in platform.get_devices() if d.available and d.compiler_available]
        except cl.Error:
            continue  # a driver that is installed without its hardware
    return devices


def choose_device(number: int | None) -> cl.Device:
    """The numbered device, or a discrete GPU, else any GPU, else any device."""
    devices = list_devices()
    if not devices:
        raise DeviceError(NO_DRIVER)
    if number is None:
        return min(devices, key=lambda d: (not d.type & cl.device_type.GPU, bool(d.host_unified_memory)))
    if number >= len(devices):
        raise ArgumentError(f"there is no opencl:{number}; the last is opencl:{len(devices) - 1} (see tune devices)")
    return devices[number]


def target_of(device: cl.Device) -> str:
    devices = list_devices()
    return f"opencl:{devices.index(device)}" if device in devices and device != choose_device(None) else "opencl"


def float32_gaps(device: cl.Device) -> frozenset[Gap]:
    flags = cl.device_fp_config
    offered = {Gap.SUBNORMALS: flags.DENORM, Gap.DIVISION: flags.CORRECTLY_ROUNDED_DIVIDE_SQRT}
    return frozenset(gap for gap, flag in offered.items() if not device.single_fp_config & flag)


def describe(device: cl.Device) -> Device:
    is_cpu = bool(device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU)  # Oclgrind is both
    return Device(
        backend="opencl",
        model=device.name.strip(),
        features=device.opencl_c_version.strip(),
        threads=device.max_compute_units,
        driver=device.driver_version.strip(),
        vector_bytes=max(16, 4 * device.native_vector_width_float),
        cache_bytes=(device.local_mem_size, device.global_mem_cache_size, device.global_mem_cache_size),
        has_fma=bool(device.single_fp_config & cl.device_fp_config.FMA) and Gap.SUBNORMALS not in float32_gaps(device),
        has_float64="cl_khr_fp64" in device.extensions,
        groups=GroupLimits(
            items=device.max_work_group_size,
            items_by_axis=(device.max_work_item_sizes[0], device.max_work_item_sizes[1]),
            local_bytes=device.local_mem_size,
            lockstep=not is_cpu,
            allocation_bytes=device.max_mem_alloc_size,
        ),
    )
