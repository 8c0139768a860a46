"""The cache under crashes, damage, contention and bad folders."""

import importlib.util
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import warnings

import pytest

from subgraph_lower import counters, host_machine
from subgraph_lower.runtime import cache, compiler, library

ANSWER = 'extern "C" int answer() { return 42; }\n'


@pytest.fixture(autouse=True)
def headers(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_DIR", str(tmp_path / "cache"))
    counters.reset()
    (tmp_path / "include").mkdir()
    return tmp_path / "include"


def start(function):
    """Runs `function` in another process, which has loaded no library yet."""

    def main():
        library._loaded.clear()
        counters.reset()
        function()

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(120)
        assert process.exitcode == 0


def wrap_compiler(tmp_path, monkeypatch, first):
    """Makes CXX a script that runs the shell command `first`, and then the real compiler."""
    path = tmp_path / "cxx"
    path.write_text(f'#!/bin/sh\n{first}\nexec {compiler.find().command[0]} "$@"\n')
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))
    return path


def load_anew(headers, source=ANSWER):
    """Loads as a new process would, and says whether that needed a build."""
    library._loaded.clear()
    counters.reset()
    assert library.load_library(source, headers).answer() == 42
    return "miss" if "cache_misses" in counters.snapshot() else "hit"


def test_warm_cache_starts_no_process_and_cold_starts_one(headers):
    def load_and_count(expected):
        events = []
        sys.addaudithook(lambda event, _: events.append(event))
        host_machine.processor.cache_clear()
        host_machine.openmp_library.cache_clear()
        host_machine.cpu()
        assert library.load_library(ANSWER, headers).answer() == 42
        assert sum(e in ("subprocess.Popen", "os.system", "os.fork") for e in events) == expected

    finish(start(lambda: load_and_count(1)))
    finish(start(lambda: load_and_count(0)))


def test_processes_share_one_build_on_a_cold_cache(headers, tmp_path, monkeypatch):
    wrap_compiler(tmp_path, monkeypatch, f"echo run >> {tmp_path}/runs; sleep 0.3")
    finish(*[start(lambda: load_anew(headers)) for _ in range(4)])
    assert (tmp_path / "runs").read_text() == "run\n"
    assert [path.suffix for path in cache.folder().iterdir()] == [".so"]


def test_process_killed_while_compiling(headers, tmp_path, monkeypatch):
    started = tmp_path / "started"
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    hang_once = f"[ -e {started} ] || {{ touch {started}; sleep 100; }}"
    wrap_compiler(tmp_path, monkeypatch, hang_once)
    victim = start(lambda: (os.setpgrp(), load_anew(headers)))
    while not started.exists():
        assert victim.is_alive()
        time.sleep(0.01)
    waiter = start(lambda: load_anew(headers))
    os.killpg(victim.pid, signal.SIGKILL)
    victim.join()
    finish(waiter)
    assert load_anew(headers) == "hit"


def test_drafts_of_killed_writers_are_swept(monkeypatch):
    def die_before_the_rename():
        monkeypatch.setattr(os, "replace", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        cache.write_text("name", "text")

    start(die_before_the_rename).join()
    assert cache.read_text("name") is None
    (litter,) = cache.folder().iterdir()
    os.utime(litter, (0, 0))
    cache.write_text("next", "Its first write makes a process sweep.")
    assert not litter.exists()


def test_a_holder_that_hangs_is_not_waited_for_forever(monkeypatch):
    monkeypatch.setattr(cache, "_LOCK_PATIENCE_SECONDS", 0.05)
    with cache.exclusive("name"), cache.exclusive("name"):
        cache.write_text("name", "made")
    assert cache.read_text("name") == "made"


def flip_a_middle_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "corrupted": flip_a_middle_bit,
    "swapped": lambda path: cache.write("other", cache.read(path.name)).replace(path),
    "unloadable": lambda path: cache.write(path.name, b"not a library"),
    "deleted": os.unlink,
    "folder deleted": lambda path: shutil.rmtree(path.parent.parent),
    "cleared": lambda path: cache.clear(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_miss_and_spares_the_loaded_library(damage, headers):
    assert load_anew(headers) == "miss"
    library._loaded.clear()
    in_use = library.load_library(ANSWER, headers)
    (entry,) = cache.folder().iterdir()
    DAMAGE[damage](entry)
    assert in_use.answer() == 42
    assert [load_anew(headers), load_anew(headers)] == ["miss", "hit"]


def test_folder_deleted_while_compiling(headers, tmp_path, monkeypatch):
    once = tmp_path / "once"
    delete = f"[ -e {once} ] || {{ touch {once}; rm -r {tmp_path}/cache; }}"
    wrap_compiler(tmp_path, monkeypatch, delete)
    assert [load_anew(headers), load_anew(headers)] == ["miss", "hit"]


@pytest.mark.parametrize("change", ["source", "header", "compiler", "flags", "cpu"])
def test_the_key_covers(change, headers, tmp_path, monkeypatch):
    wrapper = wrap_compiler(tmp_path, monkeypatch, "")
    (headers / "a.h").write_text("// one")
    assert [load_anew(headers), load_anew(headers)] == ["miss", "hit"]
    if change == "header":
        (headers / "a.h").write_text("// two")
    elif change == "compiler":
        wrapper.write_text(wrapper.read_text() + "# upgraded")
    elif change == "flags":
        monkeypatch.setenv("SUBGRAPH_LOWER_CXXFLAGS", "-O1")
    elif change == "cpu":
        other = host_machine.processor()._replace(identity="another")
        monkeypatch.setattr(host_machine, "processor", lambda: other)
    assert load_anew(headers, ANSWER + " " * (change == "source")) == "miss"


@pytest.mark.parametrize("fault", ["below a file", "open to others", "a link", "another's"])
def test_unusable_folder_warns_once_and_is_replaced(fault, headers, tmp_path, monkeypatch):
    wanted = cache.folder()
    if fault == "below a file":
        shutil.rmtree(wanted.parent)
        wanted.parent.touch()
    elif fault == "open to others":
        wanted.chmod(0o777)
    elif fault == "a link":
        wanted.rmdir()
        wanted.symlink_to(headers)
    elif os.geteuid() == 0:
        os.chown(wanted, 12345, 12345)
    else:
        pytest.skip("only root can give a folder away")
    with pytest.warns(RuntimeWarning, match="cannot use the cache folder") as caught:
        assert [load_anew(headers), load_anew(headers)] == ["miss", "hit"]
    assert len(caught) == 1
    assert cache.folder() != wanted
    assert cache.folder().stat().st_mode & 0o777 == 0o700


def test_folder_that_refuses_a_write_is_replaced():
    wanted = cache.folder()
    (wanted / "name" / "in the way").mkdir(parents=True)
    with pytest.warns(RuntimeWarning, match="cannot use the cache folder"):
        assert cache.write_text("name", "text").parent != wanted
    assert cache.read_text("name") == "text"


def test_full_disk_leaves_no_partial_entry():
    def write_too_much():
        warnings.simplefilter("ignore")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(OSError, match="too large"):
            cache.write("name", bytes(2000))
        cache.folder().rmdir()

    finish(start(write_too_much))
    assert not list(cache.folder().iterdir())


def test_private_whatever_the_umask(headers):
    usual = os.umask(0)
    try:
        load_anew(headers)
    finally:
        os.umask(usual)
    for path in [cache.folder(), *cache.folder().iterdir()]:
        assert path.stat().st_mode & 0o077 == 0


def test_default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("SUBGRAPH_LOWER_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder().parent == tmp_path / "subgraph_lower"


def test_size_bound_drops_the_least_recently_used(monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_MB", "0.1")
    cache.write("favourite", bytes(5000))
    for i in range(100):
        os.utime(cache.write(f"entry{i}", bytes(5000)), (i, i))
        assert cache.read("favourite")
        assert cache.size() <= cache.limit()
    assert cache.read("entry0") is None
    assert cache.read("entry98")


def test_bad_size_bound(monkeypatch):
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_MB", "lots")
    with pytest.raises(ValueError, match="SUBGRAPH_LOWER_CACHE_MB"):
        cache.limit()


def test_clear_spares_the_users_own_files():
    cache.write_text("entry", "text")
    (cache.folder().parent / "notes.txt").write_text("mine")
    assert (cache.clear(), cache.size()) == (1, 0)
    assert (cache.folder().parent / "notes.txt").read_text() == "mine"


def test_python_file_is_importable_and_repaired():
    name, text = cache.key("kernel") + ".py", "value = 'ü'"
    path = cache.text_file(name, text)
    path.write_text("value = 'damaged'")
    spec = importlib.util.spec_from_file_location("kernel", cache.text_file(name, text))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert module.value == "ü"
    assert cache.read_text(name) == text


def test_names():
    assert cache.key("ab", "c") != cache.key("a", "bc")
    with pytest.raises(ValueError, match="cannot name a cache entry"):
        cache.write_text("../outside", "text")
