"""Barriers, fences and the hand-over between kernels."""

from typing import Any

from cutlass import Boolean, Int32

from dsa_kernels.sm90.ptx import emit, lane, thread


def griddepcontrol_wait() -> None:
    """Must precede all global memory access: kernels start before their predecessor ends."""
    emit("griddepcontrol.wait;")
    emit("griddepcontrol.launch_dependents;")


def griddepcontrol_launch_dependents(*, when: Any = None) -> None:
    """Let the next kernel start before this one has waited. Only within one operator."""
    emit("griddepcontrol.launch_dependents;", when=when)


def cluster_arrive(*, release: bool) -> None:
    """`release` makes this thread's earlier stores visible to those that wait."""
    emit(f"barrier.cluster.arrive.{'release' if release else 'relaxed'}.aligned;")


def publish_barriers() -> None:
    """Arrive, so that the cluster may use this block's new mbarriers. Cheaper than a release."""
    emit("fence.mbarrier_init.release.cluster;")
    warp()
    cluster_arrive(release=False)


def cluster_wait() -> None:
    emit("barrier.cluster.wait.aligned;")


def block() -> None:
    emit("bar.sync 0;")


def warp() -> None:
    emit("bar.warp.sync -1;")


def named_barrier_sync(barrier: Int32, threads: int, *, when: Any = None) -> None:
    """Wait until `threads` threads have synchronised or arrived at a named barrier."""
    emit(f"bar.sync $0, {threads};", "", "r", barrier, when=when)


def named_barrier_any(barrier: Int32, threads: int, condition: Boolean) -> Boolean:
    """Synchronise, and say whether `condition` holds in any of the threads."""
    return emit(f"bar.red.or.pred $0, $1, {threads}, $2;", "b", "rb", barrier, condition)[0]


def named_barrier_arrive(barrier: Int32, threads: int, *, when: Any = None) -> None:
    emit(f"bar.arrive $0, {threads};", "", "r", barrier, when=when)


def initialise(barrier: Int32, arrivals: int, *, when: Any = None) -> None:
    """Set up a barrier in 8 bytes of shared memory."""
    emit(f"mbarrier.init.shared.b64 [$0], {arrivals};", "", "r", barrier, when=when)


def initialise_each(first: Int32, count: int, *, arrivals: int) -> None:
    """Set up `count` adjacent barriers. Called by the whole block."""
    initialise(first + thread() * 8, arrivals, when=thread() < count)


def arrive(barrier: Int32, *, when: Any = None) -> None:
    emit("mbarrier.arrive.shared.b64 _, [$0];", "", "r", barrier, when=when)


def arrive_as_warp(barrier: Int32) -> None:
    """One arrival, once all the lanes have come."""
    warp()
    arrive(barrier, when=lane() == 0)


def arrive_expecting(barrier: Int32, size: Int32, *, when: Any = None) -> None:
    """Arrive, and hold the barrier until bulk copies have delivered `size` more bytes."""
    emit("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", "", "rr", barrier, size, when=when)


def arrive_after_copies(barrier: Int32) -> None:
    """Counts as one arrival once this thread's asynchronous copies have landed."""
    emit("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", "", "r", barrier)


def wait(barrier: Int32, parity: Int32) -> None:
    text = """{
    .reg .pred done;
    RETRY:
    mbarrier.try_wait.parity.shared.b64 done, [$0], $1;
    @!done bra RETRY;
    }"""
    emit(text, "", "rr", barrier, parity)


def fence_proxy_async() -> None:
    """Order this thread's shared-memory stores before matrix instructions that read them."""
    emit("fence.proxy.async.shared::cta;")


def set_registers(count: int, *, grow: bool) -> None:
    emit(f"setmaxnreg.{'inc' if grow else 'dec'}.sync.aligned.u32 {count};")
