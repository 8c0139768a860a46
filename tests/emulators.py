"""Runs kernels on processors that this machine is not: Arm under qemu, and AVX-512 under Bochs."""

import dataclasses
import os
import re
import shutil
import subprocess
from pathlib import Path

import torch
from process_support import run

from subgraph_lower import host_machine, passes
from subgraph_lower.faults import raise_fault
from subgraph_lower.runtime import compiler, launch, library

HARNESS = Path(__file__).parent / "harness"
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
_FLOATS = {torch.float64: "d", torch.float32: "f", torch.float16: "h", torch.bfloat16: "b"}


class Image:
    """A launch's arguments and memory in one block, as harness/run_kernel.cpp takes them."""

    def __init__(self, tensors, sizes):
        as_bytes = lambda storage: torch.empty(0, dtype=torch.uint8).set_(storage)
        address = lambda tensor: tensor.untyped_storage().data_ptr()
        self.storages, starts, self.size = [], {}, 8 * (3 + len(tensors) + len(sizes))
        for key, tensor in {address(each): each for each in tensors}.items():
            starts[key], data = self.size + -self.size % 64, as_bytes(tensor.untyped_storage())
            self.storages.append((starts[key], data, tensor.dtype))
            self.size = starts[key] + len(data)
        offsets = [starts[address(t)] + t.storage_offset() * t.itemsize for t in tensors]
        self.header = [len(tensors), torch.get_num_threads(), *offsets, *sizes]

    def save(self, path):
        image = torch.from_file(str(path), shared=True, size=self.size, dtype=torch.uint8)
        header = torch.tensor([0, *self.header]).view(torch.uint8)
        image[: len(header)] = header
        for start, data, _ in self.storages:
            image[start : start + len(data)] = data
        return image

    def restore(self, image):
        for start, data, _ in self.storages:
            data.copy_(image[start : start + len(data)])


@dataclasses.dataclass
class Entries:
    """Stands in for a loaded library."""

    path: Path
    here: object = None


def stand_in(emulator, monkeypatch):
    """An emulated kernel is given tensors, so each is launched alone."""
    monkeypatch.setattr(library, "load_libraries", emulator.load_libraries)
    monkeypatch.setattr(launch, "cpu_launcher", emulator.cpu_launcher)
    monkeypatch.setattr(passes, "plan_workspaces", lambda program, is_native: program)


class EmulatedArm:
    """Stands in for the loader and the launcher: kernels are cross-compiled, and run in qemu."""

    def __init__(self, folder):
        self.folder, self.launches, self.libraries = folder, 0, 0
        self.runner = folder / "run_kernel"
        run(ARM_COMPILER, HARNESS / "run_kernel.cpp", "-o", self.runner)
        loader = run(ARM_COMPILER, "-print-file-name=ld-linux-aarch64.so.1").strip()
        self.root = Path(loader).resolve().parents[1]

    def load_libraries(self, sources, include_dir, machine=None):
        cross = dataclasses.replace(compiler.find(), link_flags=())
        built = {}
        for source in set(sources):
            self.libraries += 1
            built[source] = self.folder / f"{self.libraries}.so"
            built[source].write_bytes(cross.build(source, include_dir))
        return [Entries(built[source]) for source in sources]

    def cpu_launcher(self, built, symbol, name, buffers, sizes):
        return lambda *args: self.launch((built, symbol), name, args[:buffers], args[buffers:])

    def launch(self, entry, name, tensors, sizes):
        (built, symbol), path, layout = entry, self.folder / "memory", Image(tensors, sizes)
        image = layout.save(path)
        run(ARM_EMULATOR, "-L", self.root, self.runner, built.path, symbol, path)
        layout.restore(image)
        path.unlink()
        self.launches += 1
        if faults := int(image[0]):
            raise_fault(faults, name)


class EmulatedAvx512:
    """Records launches of the portable 16-lane build, and repeats them with AVX-512 in one boot.

    Bochs 2.7 takes a gather whose indices are in zmm16 or above for an illegal instruction.
    """

    FLAGS = "-DSL_PORTABLE_BYTES=64"
    LARGEST_IMAGE = 1 << 20

    def __init__(self, folder):
        self.folder, self.root, self.launches, self.built = folder, folder / "root", [], {}
        self.root.mkdir()
        self.load_here, self.launcher_here = library.load_libraries, launch.cpu_launcher

    def load_libraries(self, sources, include_dir, machine=None):
        here = compiler.find()
        flags = [f for f in here.flags if f not in (self.FLAGS, "-march=native")]
        cross = dataclasses.replace(here, flags=(*flags, "-march=skylake-avx512"))
        for source in set(sources) - self.built.keys():
            self.built[source] = self.root / f"{len(self.built)}.so"
            self.built[source].write_bytes(cross.build(source, include_dir))
        loaded = self.load_here(sources, include_dir)
        return [Entries(self.built[source], each) for source, each in zip(sources, loaded)]

    def cpu_launcher(self, built, symbol, name, buffers, sizes):
        here = self.launcher_here(built.here, symbol, name, buffers, sizes)

        def record(*args):
            image, number = Image(args[:buffers], args[buffers:]), len(self.launches)
            if image.size > self.LARGEST_IMAGE:
                return here(*args)
            image.save(before := self.root / f"{number}.before")
            try:
                here(*args)
            except BaseException:
                before.unlink()
                raise
            image.save(self.root / f"{number}.after")
            parts = [f"{_FLOATS.get(t, 'i')} {at} {at + len(x)}" for at, x, t in image.storages]
            files = f"/{built.path.name} {symbol} /{number}.before /{number}.after"
            self.launches.append(f"{files} {len(parts)} {' '.join(parts)}")

        return record

    def add_program(self, path):
        shutil.copy(path, self.root)
        self.launches.append(f"/{path.name}")

    def boot(self, linux, timeout):
        """What harness/replay_kernels.cpp prints."""
        run("g++", "-O2", "-mf16c", HARNESS / "replay_kernels.cpp", "-o", self.root / "init")
        (self.root / "launches").write_text("\n".join(self.launches) + "\n\0")
        self._add_shared_libraries()
        disc, serial = self.folder / "disc", self.folder / "serial"
        disc.mkdir()
        subprocess.run(
            "find . | cpio -o -H newc >../disc/root", shell=True, cwd=self.root, check=True
        )
        shutil.copy(linux, disc / "linux")
        shutil.copy("/usr/lib/ISOLINUX/isolinux.bin", disc)
        shutil.copy("/usr/lib/syslinux/modules/bios/ldlinux.c32", disc)
        # Bochs misreports the size of the compacted register state. Lazy binding uses that too.
        options = "console=ttyS0 quiet mitigations=off clearcpuid=xsaves,xsavec,pku LD_BIND_NOW=1"
        (disc / "isolinux.cfg").write_text(f"default linux initrd=root {options}\n")
        bootable = ["-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", 4, "-boot-info-table"]
        run("xorriso", "-as", "mkisofs", "-quiet", *bootable, "-o", self.folder / "disc.iso", disc)
        (self.folder / "bochsrc").write_text(_BOCHSRC)
        (self.folder / "commands").write_text("continue\nquit\n")
        subprocess.run(
            ["bochs", "-q", "-f", "bochsrc", "-rc", "commands"],
            cwd=self.folder,
            env=os.environ | {"TERM": "xterm"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
        )
        return serial.read_text(errors="replace")

    def _add_shared_libraries(self):
        users = [self.root / "init", *self.built.values()]
        needed = {*re.findall(r"(/\S+) \(0x", run("ldd", *users)), host_machine.openmp_library()}
        for path in map(Path, needed):
            # A library may be wanted at the path that it has here, or by its name alone.
            for folder in self.root / "lib", self.root / path.parent.relative_to("/"):
                folder.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, folder)


_BOCHSRC = """
display_library: term
cpu: model=corei7_skylake_x, ips=200000000, reset_on_triple_fault=0
memory: guest=2048, host=2048
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial
sound: driver=dummy
speaker: enabled=0
panic: action=fatal
log: log
"""
