"""The emulator computes what the PTX ISA specifies, and reports the faults that it promises to."""

from types import SimpleNamespace

import pytest
import torch

from dsa_kernels.jit import driver
from tests.ptx_emulator import EmulationError, emulated_hopper

pytestmark = pytest.mark.usefixtures("seeded")

# A body finds its thread index in %t, and the addresses of its own word in %in, %out and %own.
TEMPLATE = """\
.extern .shared .align 1024 .b8 smem[];
.visible .entry test(.param .u64 input, .param .u64 output) {
    .reg .b32 %t, %own, %r<9>; .reg .b64 %in, %out, %rd<4>; .reg .pred %p<3>;
    mov.u32 %t, %tid.x; ld.param.u64 %in, [input]; ld.param.u64 %out, [output];
    mad.wide.u32 %in, %t, 4, %in; mad.wide.u32 %out, %t, 4, %out;
    mov.u32 %own, smem; mad.lo.u32 %own, %t, 4, %own;
    ld.global.b32 %r1, [%in];
    BODY
    st.global.b32 [%out], %r0;
}
"""
LANES = torch.arange(32, dtype=torch.int32)


def run(body, values=LANES, cluster=1, **options):
    """Runs a thread for each value, which it finds in %r1. Returns their %r0."""
    result = torch.empty(len(values), dtype=torch.int32)
    ptx = TEMPLATE.replace("BODY", body)
    binary = SimpleNamespace(
        ptx=ptx,
        entry="test",
        threads=len(values),
        shared_bytes=8192,
        signature="QQ",
        cluster=cluster,
    )
    with emulated_hopper(**options):
        driver.launch(binary, values.device, (cluster, 1, 1), [values.data_ptr(), result])
    return result


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("prmt.b32 %r0, 0x11228344, 0xaabbccdd, 0x7490", 0xAADDFF44),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x6a", 0x6A),
        ("bfe.s32 %r0, 0x0a50, 8, 4", 0xFFFFFFFA),
        ("bfe.u32 %r0, -1, 28, 8", 0xF),
        ("bfi.b32 %r0, 0xfab, 0x11111111, 8, 8", 0x1111AB11),
        ("shf.l.wrap.b32 %r0, 0xa0000000, 1, 36", 0x1A),
        ("shf.r.clamp.b32 %r0, 5, 7, 40", 7),
        ("shr.s32 %r0, -8, 99", 0xFFFFFFFF),
        ("shr.u32 %r0, -8, 28", 0xF),
        ("bfind.u32 %r0, 0", 0xFFFFFFFF),
        ("bfind.shiftamt.u32 %r0, 0x100", 23),
        ("bfind.u32 %r0, 0x80000100", 31),
        ("bfind.s32 %r0, -9", 3),
        ("clz.b32 %r0, 0", 32),
        ("clz.b32 %r0, 0x100", 23),
        ("cp.async.bulk.prefetch.L2.global [%in], 64; mov.b32 %r0, 7", 7),
        ("brev.b32 %r0, 6", 0x60000000),
        ("mul.hi.s32 %r0, -2, 0x40000001", 0xFFFFFFFF),
        ("mul.hi.u32 %r0, -2, 0x40000001", 0x40000000),
        ("rem.s32 %r0, -7, 4", 0xFFFFFFFD),
        ("min.u32 %r0, -1, 3", 3),
        ("max.f32 %r0, 0f7FC00000, 0fBF800000", 0xBF800000),
        ("max.NaN.f32 %r0, 0fBF800000, 0f7FC00000", 0x7FFFFFFF),
        ("min.f32 %r0, 0f00000000, 0f80000000", 0x80000000),
        ("add.f32 %r0, 0f7F800000, 0fFF800000", 0x7FFFFFFF),
        ("add.rp.f32 %r0, 0f3F800000, 0f00800000", 0x3F800001),
        ("ex2.approx.ftz.f32 %r0, 0fC3020000", 0),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000", 0x7FFFFFFF),
        ("cvt.rn.f32.s32 %r0, -3", 0xC0400000),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000", 0x3F803F82),
        ("mul.rn.bf16x2 %r0, 0x80100010, 0x7b807b80", 0xBB003B00),  # subnormal inputs
        ("setp.ltu.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 0, %p0", 1),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 0, %p0", 0),
        ("{ .reg .b16 a, b; mov.b32 {a, b}, 0x12345678; mov.b32 %r0, {b, a}; }", 0x56781234),
        ("redux.sync.add.s32 %r0, %t, -1", 496),
        ("setp.lt.u32 %p0, %t, 4; vote.sync.ballot.b32 %r0, !%p0, -1", 0xFFFFFFF0),
    ],
)
def test_instruction(instruction, expected):
    assert run(instruction + ";").view(torch.uint32).tolist() == [expected] * 32


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_conversions_round_as_pytorch_does(name, dtype):
    values = torch.randn(1024) * 2.0 ** torch.randint(-28, 20, (1024,))
    body = f"{{ .reg .b16 h; cvt.rn.{name}.f32 h, %r1; cvt.f32.{name} %r0, h; }}"
    assert torch.equal(run(body, values).view(torch.float32), values.to(dtype).float())


def test_lanes_reconverge_even_from_code_placed_after_the_meeting_point():
    body = """
        mov.b32 %r2, 0; setp.ne.u32 %p0, %t, 0; @%p0 bra count;
        meet: shfl.sync.bfly.b32 %r0, %r2, 1, 31, -1; bra done;
        count: add.s32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, %t; @%p1 bra count; bra meet;
        done:"""
    assert torch.equal(run(body), LANES ^ 1)


def test_schedules_expose_a_missing_barrier():
    values = torch.arange(64, dtype=torch.int32)
    body = "st.shared.b32 [%own], %r1; {} xor.b32 %own, %own, 128; ld.shared.b32 %r0, [%own];"

    def always_right(barrier):
        results = [run(body.format(barrier), values, seed=seed) for seed in range(8)]
        return all(torch.equal(result, values ^ 32) for result in results)

    assert always_right("bar.sync 1, 64;")
    assert not always_right("")


MBARRIER_WAIT = "{ spin: mbarrier.try_wait.parity.shared.b64 %p1, [smem+512], 0; @!%p1 bra spin; }"
MBARRIER_INIT = "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [smem+512], 32; bar.sync 0;"
MBARRIER_ARRIVE = "cp.async.mbarrier.arrive.noinc.shared.b64 [smem+512];"


@pytest.mark.parametrize(
    ("wait", "lands"),
    [
        ("cp.async.commit_group; cp.async.wait_group 0;", True),
        ("cp.async.commit_group; cp.async.wait_group 1;", False),
        ("cp.async.wait_group 0;", False),
        (MBARRIER_ARRIVE + MBARRIER_WAIT, True),
        (MBARRIER_ARRIVE, False),
    ],
)
def test_a_copy_lands_only_when_a_wait_covers_it(wait, lands):
    copy = "cp.async.ca.shared.global [%own], [%in], 4, 2;"
    result = run(f"{MBARRIER_INIT} {copy} {wait} ld.shared.b32 %r0, [%own];", LANES + 0x50000)
    assert torch.equal(result, LANES) if lands else result.view(torch.float32).isnan().all()


def test_a_peek_at_an_mbarrier_gives_both_answers():
    peek = "mbarrier.test_wait.parity.shared.b64 %p1, [smem+512], 0; selp.b32 %r0, 1, 0, %p1;"
    body = MBARRIER_INIT + MBARRIER_ARRIVE + peek
    assert {run(body, seed=seed)[0].item() for seed in range(16)} == {0, 1}


# Every fourth lane (%p2) copies 16 bytes.
QUARTER = (
    "and.b32 %r2, %t, 3; setp.eq.u32 %p2, %r2, 0; "
    "createpolicy.fractional.L2::evict_first.b64 %rd0, 1.0;"
)
BULK = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
BULK_COPY = f"@%p2 {BULK} [%own], [%in], 16, [smem+512];"
HINTED_BULK_COPY = f"@%p2 {BULK}.L2::cache_hint [%own], [%in], 16, [smem+512], %rd0;"
READ_OWN = "ld.shared.b32 %r0, [%own];"


def expect(size):
    """All lanes arrive, and lane 0 announces the bytes."""
    return f"selp.b32 %r3, {size}, 0, %p0; mbarrier.arrive.expect_tx.shared.b64 _, [smem+512], %r3;"


@pytest.mark.parametrize(
    ("body", "landed"),
    [
        (expect(128) + BULK_COPY + MBARRIER_WAIT, 32),
        (HINTED_BULK_COPY + expect(128) + MBARRIER_WAIT, 32),
        (expect(128) + BULK_COPY, 0),
        (expect(64) + BULK_COPY + MBARRIER_WAIT, 16),
        (expect(0) + BULK_COPY + MBARRIER_WAIT, 0),
        (
            "mbarrier.expect_tx.shared.b64 [smem+512], 4;"
            + (BULK_COPY + MBARRIER_ARRIVE + MBARRIER_WAIT),
            32,
        ),
        (
            (expect(128) + BULK_COPY + MBARRIER_WAIT)
            + (expect(128) + BULK_COPY + MBARRIER_WAIT.replace("], 0;", "], 1;")),
            32,
        ),
    ],
)
def test_bulk_copies_land_as_far_as_the_awaited_bytes_reach(body, landed):
    result = run(f"st.shared.b32 [%own], 0; {MBARRIER_INIT} {QUARTER} {body} {READ_OWN}")
    assert torch.equal(result[:landed], LANES[:landed])
    assert result[landed:].view(torch.float32).isnan().all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (expect(144) + BULK_COPY + MBARRIER_WAIT, r"(?s)deadlock.* 16 bytes"),
        (expect(1 << 20), "cannot await"),
        (BULK_COPY.replace("16,", "8,"), "not a multiple of 16"),
        (BULK_COPY.replace("%own", "%own+8"), "shared access .* misaligned"),
        (BULK_COPY.replace("%in", "%in+8"), "global access .* misaligned"),
        (BULK_COPY.replace("%own", "%own+8080"), "shared access .* out of bounds"),
        (BULK_COPY.replace("16,", "32,"), "global access .* out of bounds"),
    ],
)
def test_a_bad_bulk_copy_is_reported(body, message):
    with pytest.raises(EmulationError, match=message):
        run(MBARRIER_INIT + QUARTER + body)


@pytest.mark.parametrize("size", [0, 8, 16])
def test_a_hinted_copy_fills_up_with_zeros(size):
    copy = f"@%p2 cp.async.cg.shared.global.L2::cache_hint [%own], [%in], 16, {size}, %rd0;"
    result = run(f"{QUARTER} {copy} cp.async.wait_all; {READ_OWN}")
    assert torch.equal(result, LANES * (size > LANES % 4 * 4))


@pytest.mark.parametrize(
    "move",
    [
        "st.shared.b32 [%own], %r1; ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r0}, [%r2];",
        "stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r2], {%r1};" + READ_OWN,
    ],
)
def test_matrix_moves_transpose(move):
    matrix = torch.randint(2**15, (8, 8), dtype=torch.int16)
    result = run(f"mad.lo.u32 %r2, %t, 12, %own; {move}", matrix.view(torch.int32).flatten())
    assert torch.equal(result.view(torch.int16).view(8, 8), matrix.T)


@pytest.mark.parametrize("n", [8, 16])
def test_a_narrow_product_takes_subnormals_from_registers(n):
    codes = torch.randint(128, (128, 2), dtype=torch.int16)
    b = torch.randint(-4, 5, (n, 16)).double() * 2.0**100
    stored = b.view(n // 8, 8, 2, 8).transpose(1, 2).bfloat16().flatten().view(torch.int32)
    fill = "".join(f"st.shared.b32 [smem+{4 * i}], {x};" for i, x in enumerate(stored.tolist()))
    accumulators = ", ".join(f"%d{i}" for i in range(n // 2))
    body = f"""
        .reg .b32 %d<8>; {fill} bar.sync 0; mov.b64 %rd0, 0x1000080040;
        wgmma.mma_async.sync.aligned.m64n{n}k16.f32.bf16.bf16
            {{{accumulators}}}, {{0, 0, 0, %r1}}, %rd0, 0, 1, 1, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        mov.b32 %r0, %d{n // 2 - 1};"""
    result = run(body, codes.view(torch.int32).flatten()).view(torch.float32)
    # The last fragment is the upper half of K; the last accumulator is the last odd columns.
    expected = codes.view(32, 8).double() * 2.0**-133 @ b[-7::2, 8:].T
    assert torch.equal(result.view(32, 4).double(), expected)


PRODUCT = (
    "mov.b64 %rd0, 0x4000004000010040; "
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r2, %r3, %r4, %r5}, %rd0, %rd0, "
    "0, 1, 1, 0, 0; wgmma.commit_group.sync.aligned; "
)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %r0, [%in+4];", r"(?s)offset 512 .*argument 0.*line 8 .*thread 127"),
        ("st.shared.b32 [smem+8192], 0;", "shared access .* out of bounds"),
        ("ld.global.v2.b32 {%r0, %r2}, [%out];", "misaligned"),
        ("bar.sync 1, 160;", r"(?s)deadlock.*warp 3 is at PTX line 8 `bar.sync 1, 160`"),
        (MBARRIER_INIT + MBARRIER_WAIT, r"(?s)deadlock.*awaits 32 of 32"),
        (MBARRIER_WAIT, "not initialised"),
        ("bar.arrive 1, 160; bar.arrive 1, 160;", "arrives twice"),
        (PRODUCT + "mov.b32 %r6, %r2; add.f32 %r0, %r6, %r6;", "read before the wait"),
        (PRODUCT + "st.shared.b32 [%own], 0; wgmma.wait_group.sync.aligned 0;", "B changed"),
        ("forever: bra forever;", "time limit"),
        ("sad.u32 %r0, %t, %t, %t;", "unsupported instruction at PTX line 8 `sad"),
        ("add.cc.u32 %r0, %t, %t;", "unsupported instruction"),
    ],
)
def test_fault_is_reported(body, message):
    with pytest.raises(EmulationError, match=message):
        run(body, torch.zeros(128, dtype=torch.int32), time_limit=0.2)


CLUSTER_SYNC = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned; "
SEND = (
    "mov.u32 %r2, %cluster_ctarank; xor.b32 %r3, %r2, 1; mapa.shared::cluster.u32 %r4, %own, %r3; "
    "st.shared::cluster.b32 [%r4], %r2; "
)


def test_the_blocks_of_a_cluster_write_each_other_s_shared_memory():
    receive = "ld.shared.b32 %r0, [%own]; sub.u32 %r0, %r0, %r3; add.u32 %r0, %r0, %r1;"
    assert torch.equal(run(CLUSTER_SYNC + SEND + CLUSTER_SYNC + receive, cluster=2), LANES)
    with pytest.raises(EmulationError, match="may not have started"):
        run(SEND, cluster=2)
    with pytest.raises(EmulationError, match="has no block 1"):
        run(CLUSTER_SYNC + SEND)


@pytest.mark.parametrize("waits", [True, False])
def test_an_asynchronous_store_lands_when_its_barrier_is_awaited(waits):
    body = f"""
    setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [smem+512], 1; {CLUSTER_SYNC}
    @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [smem+512], 256;
    mov.u32 %r2, %cluster_ctarank; xor.b32 %r3, %r2, 1; mad.lo.u32 %own, %t, 4, %own;
    mapa.shared::cluster.u32 %r4, %own, %r3;
    mov.u32 %r5, smem; mapa.shared::cluster.u32 %r5, %r5, %r3;
    st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%r4], {{%r1, %r2}}, [%r5+512];
    {CLUSTER_SYNC} {"mbarrier.try_wait.parity.shared.b64 %p1, [smem+512], 0;" * waits}
    ld.shared.v2.b32 {{%r0, %r6}}, [%own]; sub.u32 %r6, %r6, %r3; add.u32 %r0, %r0, %r6;
    """
    assert torch.equal(run(body, cluster=2), LANES) == waits
