"""List all devices, then the OpenCL ones, then the OpenCL CPUs."""

import dpkernels as dk


def show(title, filter_string=None):
    print(f"{title}:")
    found = dk.devices(filter_string)
    for device in found:
        print(f"    Name            {device.name}")
        print(f"    Driver version  {device.driver_version}")
        print(f"    Vendor          {device.vendor}")
        print(f"    Filter string   {device.filter_string}\n")
    if not found:
        print("    none\n")


if __name__ == "__main__":
    show("All devices")
    show("OpenCL devices", "opencl")
    show("OpenCL CPU devices", "opencl:cpu")
