"""Tests the collectors against real system counters, and simulated cgroup files and mounts."""

import math
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from lantern import collectors
from lantern.metrics import cgroups, cpu
from lantern.tick import TickInput
from tests.support.scripted_model import ScriptedModel, make_error_reply

MIB = 2**20
CGROUP_V2_FILES = {
    "proc/self/cgroup": "0::/pod/app",
    "proc/self/mountinfo": "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
}
# Docker's cgroup v1 layout: the container's group is the root of each controller's mount.
CGROUP_V1_FILES = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
    "proc/self/mountinfo": "30 20 0:26 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    "31 20 0:27 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct",
}


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "FILESYSTEM_ROOT", tmp_path)

    def write_files(process, files):
        for name, text in {
            **process,
            **{f"sys/fs/cgroup/{relative_path}": content for relative_path, content in files.items()},
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write_files


def make_v2_memory_files(group, limit):
    stat = f"anon 1\ninactive_file {100 * MIB}"
    return {f"{group}/memory.max": limit, f"{group}/memory.current": 500 * MIB, f"{group}/memory.stat": stat}


def make_v1_memory_files(limit):
    return {
        "memory/memory.limit_in_bytes": limit,
        "memory/memory.usage_in_bytes": 500 * MIB,
        "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {100 * MIB}",
    }


@pytest.mark.parametrize(
    ("process", "files"),
    [
        (CGROUP_V2_FILES, make_v2_memory_files("pod/app", 500 * MIB)),
        (CGROUP_V2_FILES, make_v2_memory_files("pod/app", "max") | make_v2_memory_files("pod", 500 * MIB)),
        (CGROUP_V2_FILES | {"proc/self/cgroup": "0::/"}, make_v2_memory_files(".", 500 * MIB)),
        (CGROUP_V1_FILES, make_v1_memory_files(500 * MIB)),
    ],
)
def test_memory_uses_container_limit_and_excludes_page_cache(write_cgroup_files, process, files):
    write_cgroup_files(process, files)
    reading = collectors.memory({})
    assert (reading["percent"], reading["total_bytes"]) == (80, 500 * MIB)


@pytest.mark.parametrize(
    ("process", "files"),
    [
        (CGROUP_V2_FILES, make_v2_memory_files("pod/app", "max")),
        (CGROUP_V1_FILES, make_v1_memory_files(2**63 - 4096)),
        ({}, {}),
    ],
)
def test_memory_without_limit_uses_host_total(write_cgroup_files, process, files):
    write_cgroup_files(process, files)
    assert collectors.memory({})["total_bytes"] == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("process", "limit", "cores", "counter", "used"),
    [
        (CGROUP_V2_FILES, {"pod/cpu.max": "50000 100000"}, 0.5, "pod/cpu.stat", "usage_usec {}"),
        (CGROUP_V2_FILES, {"pod/app/cpuset.cpus.effective": "0-1,5"}, 3, "pod/app/cpu.stat", "usage_usec {}"),
        (
            CGROUP_V1_FILES,
            {"cpu,cpuacct/cpu.cfs_quota_us": 50000, "cpu,cpuacct/cpu.cfs_period_us": 100000},
            0.5,
            "cpu,cpuacct/cpuacct.usage",
            "{}000",
        ),
    ],
)
def test_cpu_uses_container_limit(write_cgroup_files, monkeypatch, process, limit, cores, counter, used):
    clock = SimpleNamespace(now=0)

    def advance_clock(seconds):
        clock.now += seconds
        write_cgroup_files({}, {counter: used.format(round(clock.now * cores * 0.6e6))})

    write_cgroup_files(process, limit)
    advance_clock(0)
    monkeypatch.setattr(cpu, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=advance_clock))
    monkeypatch.setattr(cpu, "_latest_samples", None)
    monkeypatch.setattr(psutil, "cpu_count", lambda: 64)
    assert collectors.cpu({}) == {"percent": 60, "cores": cores, "container": True, "top": []}


def test_first_cpu_reading_on_new_thread_is_nonzero_and_lists_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "_latest_samples", None)
    busy_program = tmp_path / "spinner"
    busy_program.symlink_to(shutil.which("sh"))
    with (
        subprocess.Popen([busy_program, "-c", "while :; do :; done"]) as process,
        ThreadPoolExecutor() as pool,
    ):
        try:
            reading = pool.submit(collectors.cpu, {"thresholds": {"cpu": 0}}).result()
        finally:
            process.kill()
    assert reading["percent"] > 0
    assert reading["top"][0]["percent"] > 0


def test_memory_lists_top_processes_only_above_threshold():
    assert collectors.memory({"thresholds": {"memory": 101}})["top"] == []
    sizes = [top["bytes"] for top in collectors.memory({"thresholds": {"memory": 0}})["top"]]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] > 10 * MIB


def test_reading_keys_do_not_collide_with_input_fields():
    readings = [read({}) for read in (collectors.memory, collectors.cpu, collectors.disk, collectors.health)]
    for reading in [*readings, collectors.load(), collectors.uptime()]:
        assert not reading.keys() & TickInput.model_fields.keys()


def make_statvfs_result(blocks=1000, free=500, available=500, files=1000, free_files=900):
    return os.statvfs_result((4096, 4096, blocks, free, available, files, free_files, free_files, 0, 255))


@pytest.fixture
def fake_mounts(monkeypatch):
    def install_mounts(table, statvfs):
        fields = ("device", "mountpoint", "fstype", "opts")
        partitions = [SimpleNamespace(**dict(zip(fields, line.split(), strict=True))) for line in table]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
        monkeypatch.setattr(os, "statvfs", statvfs)

    return install_mounts


def test_read_only_pseudo_and_duplicate_file_systems_are_skipped(fake_mounts):
    table = [
        "overlay / overlay rw",
        "/dev/loop3 /snap/core/1 squashfs ro,nodev",
        "/dev/sr0 /media/dvd iso9660 ro",
        "/dev/sdb1 /backup ext4 ro,relatime",
        "udev /dev devtmpfs rw",
        "efivarfs /sys/firmware/efi/efivars efivarfs rw",
        "overlay /var/lib/docker/overlay2/1/merged overlay rw",
        "/dev/sdc1 /data xfs rw,errors=remount-ro",
        "/dev/sdc1 /srv/bound xfs rw",
        "/dev/sdd1 /media/scratch ext4 rw",
        "systemd-1 /nas autofs rw",
        "nas:/export /nas nfs4 rw",
    ]
    fake_mounts(table, lambda path: make_statvfs_result(free=0, available=0))
    reading = collectors.disk({"ignore_mounts": ["/media/*"]})
    assert [mount["mount"] for mount in reading["file_systems"]] == ["/", "/nas", "/data"]


def test_bind_mounted_file_does_not_hide_volume_on_same_device(fake_mounts):
    fake_mounts(
        ["/dev/a /etc/passwd ext4 rw", "/dev/a /var/lib/postgresql ext4 rw"],
        lambda path: make_statvfs_result(),
    )
    assert [mount["mount"] for mount in collectors.disk({})["file_systems"]] == ["/var/lib/postgresql"]


def test_disk_use_excludes_reserved_blocks_and_counts_inodes(fake_mounts):
    usages = {
        "/": make_statvfs_result(free=100, available=50, free_files=10),
        "/btrfs": make_statvfs_result(files=0, free_files=0),
    }
    fake_mounts(["/dev/a / ext4 rw", "/dev/b /btrfs btrfs rw"], usages.get)
    percentages = [
        (mount["percent"], mount["inodes_percent"]) for mount in collectors.disk({})["file_systems"]
    ]
    assert percentages == [(94.8, 99), (50, 0)]


def test_disk_use_agrees_with_df(tmp_path):
    def read_df_percent():
        return int(subprocess.check_output(["df", "-P", tmp_path], text=True).split()[-2].rstrip("%"))

    before, reading, after = (
        read_df_percent(),
        collectors.disk({"mounts": [str(tmp_path)]}),
        read_df_percent(),
    )
    assert math.ceil(reading["percent"]) in (before, after)


def test_missing_explicit_mount_is_unknown(tmp_path):
    [mount] = collectors.disk({"mounts": [str(tmp_path / "gone")]})["file_systems"]
    assert mount["error"] == "No such file or directory"


def test_hung_mount_is_unknown_and_is_probed_only_once(fake_mounts):
    unblock_event, probes = threading.Event(), []

    def blocking_statvfs(path):
        if path == "/hung":
            probes.append(path)
            unblock_event.wait()
        return make_statvfs_result()

    fake_mounts(["/dev/a / ext4 rw", "nas:/ /hung nfs rw"], blocking_statvfs)
    try:
        for _ in range(20):
            root, hung = collectors.disk({})["file_systems"]
            assert (root["percent"], hung["error"]) == (50, "no answer in 2 s")
        assert len(probes) == 1
    finally:
        unblock_event.set()
    while "error" in collectors.disk({})["file_systems"][1]:
        time.sleep(0.01)


def test_health_checks_url_port_and_process(tmp_path):
    script = tmp_path / "a_service_with_a_long_name.py"
    script.write_text("input()")
    with (
        ScriptedModel(pages={"/up": {}, "/down": make_error_reply(503)}) as server,
        socket.socket() as unlistening_socket,
        subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL),
    ):
        unlistening_socket.bind(("127.0.0.1", 0))
        checks = [
            {"url": f"{server.root}/up"},
            {"url": f"{server.root}/down"},
            {"port": server.root.removeprefix("http://")},
            {"port": f"127.0.0.1:{unlistening_socket.getsockname()[1]}"},
            {"process": script.name},
            {"process": "no-such-program"},
        ]
        reading = collectors.health({"checks": checks})
    problems = [result["problem"] for result in reading["results"]]
    assert problems == [None, None, "status 503", None, "Connection refused", None, "not running"]
    assert reading["ok"] is False
