"""The default number of threads, on made-up /sys trees that follow the kernel's ABI/*/sysfs-devices-system-cpu."""

from subprocess import CompletedProcess

import pytest

from engine.backends.cpu.cores import usable_cores


def cluster(cores, *, threads=1, capacity=None, caches=(1, 1, 2, 3)):
    return [(threads, capacity, caches)] * cores


NO_L3 = (1, 1, 2)
RYZEN = cluster(8, threads=2, capacity=1024)
METEOR_LAKE = cluster(6, threads=2) + cluster(8) + cluster(2, caches=NO_L3)
RK3588 = cluster(4, capacity=414) + cluster(4, capacity=1024)


@pytest.fixture
def threads_on(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 6)

    def threads_on(cores, allowed=None, files=None, siblings_file="core_cpus_list"):
        files, first = dict(files or {}), 0
        for threads, capacity, caches in cores:
            for number in range(first, first + threads):
                cpu = f"sys/devices/system/cpu/cpu{number}"
                files[f"{cpu}/topology/{siblings_file}"] = f"{first}-{first + threads - 1}" if threads > 1 else first
                files |= {f"{cpu}/cache/index{index}/level": level for index, level in enumerate(caches)}
                files |= {f"{cpu}/cpu_capacity": capacity} if capacity else {}
            first += threads
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(allowed or range(first)), raising=False)
        return usable_cores(tmp_path)

    return threads_on


@pytest.mark.parametrize(
    ("cores", "threads"),
    [
        pytest.param(RYZEN, 8, id="hyperthreads"),
        pytest.param(cluster(8, threads=2) + cluster(16), 24, id="Raptor Lake"),
        pytest.param(cluster(8, capacity=1024) + cluster(12, capacity=730), 20, id="Arrow Lake"),
        pytest.param(METEOR_LAKE, 14, id="Meteor Lake"),
        pytest.param(cluster(4) + cluster(4, caches=()), 4, id="an island with no caches listed"),
        pytest.param(RK3588, 4, id="big.LITTLE"),
        pytest.param(cluster(1, capacity=1024) + cluster(5, capacity=800) + cluster(2, capacity=300), 6, id="3 sizes"),
        pytest.param(cluster(4, caches=NO_L3), 4, id="no L3 at all"),
    ],
)
def test_each_core_gets_a_thread_unless_it_is_far_slower(threads_on, cores, threads):
    assert threads_on(cores) == threads


@pytest.mark.parametrize(
    ("cores", "allowed", "threads"),
    [(RYZEN, [0, 1, 2, 3], 2), (RYZEN, [0, 2, 5], 3), (RK3588, [0, 1, 2], 3), (METEOR_LAKE, [20, 21], 2)],
)
def test_only_the_cpus_in_the_affinity_count_even_if_all_are_slow(threads_on, cores, allowed, threads):
    assert threads_on(cores, allowed) == threads


def test_an_old_kernels_name_for_a_cores_cpus_is_read(threads_on):
    assert threads_on(RYZEN, siblings_file="thread_siblings_list") == 8


@pytest.mark.parametrize(("allowed", "threads"), [(range(12), 6), (range(4), 4)])
def test_without_a_topology_the_physical_cores_count(threads_on, allowed, threads):
    assert threads_on([], allowed) == threads


@pytest.mark.parametrize(
    ("membership", "quotas", "threads"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "2000000 100000"}, 8),
        ("0::/slice/unit", {"slice/cpu.max": "300000 100000", "slice/unit/cpu.max": "500000 100000"}, 3),
        ("0::/slice/unit", {"slice/other/cpu.max": "100000 100000", "slice/unit/cpu.max": "500000 100000"}, 5),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_the_tightest_cgroup_quota_limits_the_threads(threads_on, membership, quotas, threads):
    files = {f"sys/fs/cgroup/{name}": quota for name, quota in quotas.items()}
    assert threads_on(RYZEN, files=files | {"proc/self/cgroup": membership}) == threads


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ([("Performance", 8), ("Efficiency", 4)], 8),
        ([("Super", 5), ("Performance", 10)], 15),
        ([(None, 4), (None, 4)], 4),
        ([], 6),
    ],
)
def test_a_macs_efficiency_cores_get_no_thread(threads_on, monkeypatch, levels, threads):
    listing = "hw.physicalcpu: 6\n"
    for level, (name, cores) in enumerate(levels):
        listing += f"hw.perflevel{level}.physicalcpu: {cores}\nhw.perflevel{level}.physicalcpu_max: {cores}\n"
        listing += f"hw.perflevel{level}.name: {name}\n" if name else ""
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("subprocess.run", lambda command, **options: CompletedProcess(command, 0, listing))
    assert threads_on([], range(16)) == threads
