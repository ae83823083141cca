"""Reads off a program where it can run, as the platform tag of a wheel."""

import struct
from pathlib import Path

ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
MACHINES = {62: "x86_64", 183: "aarch64"}
PT_INTERP = 3


def platform_tag(binary: Path) -> str:
    with binary.open("rb") as file:
        header = file.read(64)
        if len(header) < 64 or not header.startswith(ELF_64_LITTLE_ENDIAN):
            raise SystemExit("error: the binary is not a 64-bit Linux program")
        number, table, entry_size, entries = struct.unpack_from("<18xH12xQ14xHH", header)
        if number not in MACHINES:
            raise SystemExit("error: the binary is for neither x86_64 nor aarch64")
        file.seek(table)
        segments = [int.from_bytes(file.read(entry_size)[:4], "little") for _ in range(entries)]
    # A program that names a loader needs the C library that it was linked with.
    systems = ["linux"] if PT_INTERP in segments else ["manylinux_2_17", "manylinux2014", "musllinux_1_1"]
    return ".".join(f"{system}_{MACHINES[number]}" for system in systems)
