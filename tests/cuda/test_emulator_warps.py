"""Instructions that several threads take part in, against the PTX ISA's layouts in numpy."""

import subprocess

import ml_dtypes
import numpy as np
import pytest

from tests.cuda.programs import kernel, output
from tests.export.kernels.test_gpu_targets import PTXAS
from tests.support import needs

SHARED_BYTES = 227 << 10
LANES = np.arange(32)


@pytest.fixture
def run(tmp_path):
    """Runs one block on some words, and returns them. ptxas must accept the kernel too."""
    needs(PTXAS, "ptxas")

    def run(body, words, block=32):
        ptx = kernel(body, target="sm_90a")
        (tmp_path / "test.ptx").write_text(ptx)
        subprocess.run([PTXAS, "-O0", "-arch=sm_90a", "test.ptx"], cwd=tmp_path, check=True)
        path = tmp_path / "words"
        np.asarray(words).astype(np.uint32).tofile(path)
        output(f"""
            host, words = pinned_words({len(words)})
            open({str(path)!r}, "rb").readinto(words)
            function = load(open({str(tmp_path / "test.ptx")!r}).read())
            call("cuFuncSetAttribute", function, 8, {SHARED_BYTES})
            launch(function, stream, host, block={block}, shared={SHARED_BYTES})
            call("cuCtxSynchronize")
            open({str(path)!r}, "wb").write(words)
        """)
        return np.fromfile(path, np.uint32)

    return run


def as_number(instruction):
    return f"{instruction}; selp.b32 %r0, 1, 0, %p0"


# Instructions, and what they leave in each lane's %r0. %p1 is true in the first five lanes.
LANE_ANSWERS = {
    "shfl.sync.bfly.b32 %r0, %t, 5, 31, -1": LANES ^ 5,
    "shfl.sync.idx.b32 %r0, %t, 35, 31, -1": 3 + 0 * LANES,
    "shfl.sync.idx.b32 %r0, %t, 5, 0x1C1F, -1": LANES // 4 * 4 + 1,
    "shfl.sync.down.b32 %r0, %t, 3, 31, -1": np.where(LANES < 29, LANES + 3, LANES),
    "shfl.sync.down.b32 %r0, %t, 3, 0x181F, -1": np.where(LANES % 8 < 5, LANES + 3, LANES),
    "shfl.sync.up.b32 %r0, %t, 2, 0x1800, -1": np.where(LANES % 8 < 2, LANES, LANES - 2),
    as_number("shfl.sync.up.b32 %r1|%p0, %t, 2, 0, -1"): LANES >= 2,
    "vote.sync.ballot.b32 %r0, !%p1, -1": 0xFFFFFFE0 + 0 * LANES,
    as_number("vote.sync.any.pred %p0, %p1, -1"): LANES >= 0,
    as_number("vote.sync.all.pred %p0, %p1, -1"): LANES < 0,
    as_number("vote.sync.uni.pred %p0, %p1, -1"): LANES < 0,
    "st.shared.b32 [%slot], %t; bar.warp.sync -1; ld.shared.b32 %r0, [%shared+28]": 7 + 0 * LANES,
    "bar.sync 0; cp.async.ca.shared.global [%slot], [%own], 4; cp.async.wait_all; bar.warp.sync -1;"
    "ld.shared.b32 %r0, [%shared+4]": 4 + 0 * LANES,
    "st.shared.b32 [%shared+128], 0; bar.sync 0; atom.shared.add.u32 %r1, [%shared+128], %t;"
    "bar.sync 0; ld.shared.b32 %r0, [%shared+128]": LANES.sum() + 0 * LANES,
}


def test_values_pass_between_lanes(run):
    lines = [f"{code}; st.global.b32 [%own+{128 * i}], %r0;" for i, code in enumerate(LANE_ANSWERS)]
    got = run("setp.lt.u32 %p1, %t, 5;" + "\n".join(lines), np.zeros(32 * len(lines)))
    for row, (code, want) in zip(got.reshape(-1, 32), LANE_ANSWERS.items(), strict=True):
        np.testing.assert_array_equal(row, want, code)


def test_copies_fill_with_zeros_and_land_a_group_at_a_time(run):
    last = SHARED_BYTES - 16
    body = f"""
        cp.async.cg.shared.global.L2::128B [%shared+{last}], [%base], 16;
        cp.async.commit_group;
        mov.b32 %r0, 6; cp.async.cg.shared::cta.global [%shared], [%base+16], 16, %r0;
        createpolicy.fractional.L2::evict_first.b64 %rd0, 1.0;
        cp.async.ca.shared.global.L2::cache_hint [%shared+16], [%base+8], 8, %rd0;
        cp.async.ca.shared.global.L2::cache_hint [%shared+24], [%base+-4096], 4, 0, %rd0;
        {{ .reg .pred p; setp.eq.b32 p, 0, 1;
          cp.async.ca.shared.global [%shared+28], [%base], 4, p; }}
        cp.async.commit_group; cp.async.wait_group 1;
        ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%shared+{last}];
        st.global.v4.b32 [%base+32], {{%r0, %r1, %r2, %r3}};
        cp.async.wait_all;
        ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%shared];
        st.global.v4.b32 [%base+48], {{%r0, %r1, %r2, %r3}};
        ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%shared+16];
        st.global.v4.b32 [%base+64], {{%r0, %r1, %r2, %r3}};
    """
    got = run(body, [1, 2, 3, 4, 5, 0x60007, 8, 9] + [99] * 12, block=1)
    assert got[8:].tolist() == [1, 2, 3, 4, 5, 7, 0, 0, 3, 4, 0, 1]


def registers(name, count, first=0):
    return "{" + ", ".join(f"%{name}{first + i}" for i in range(count)) + "}"


def to_shared(num_bytes, block):
    """Copies the start of global memory to shared memory."""
    copies = [
        f"cp.async.ca.shared.global [%slot+{at}], [%own+{at}], 4;"
        for at in range(0, num_bytes, 4 * block)
    ]
    return "\n".join([*copies, "cp.async.wait_all; fence.proxy.async.shared::cta; bar.sync 0;"])


def test_ldmatrix_gives_each_lane_its_pair(run):
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    matrices = rows[LANES ^ 21].reshape(4, 8, 8)
    lines = [to_shared(512, 32), "xor.b32 %r7, %t, 21; mad.wide.u32 %rd0, %r7, 16, %shared;"]
    want = []
    for count in (1, 2, 4):
        for suffix in ("", ".trans"):
            name = f"ldmatrix.sync.aligned.m8n8.x{count}{suffix}.shared.b16"
            lines.append(f"{name} {registers('r', count)}, [%rd0];")
            for index, matrix in enumerate(matrices[:count]):
                lines.append(f"st.global.b32 [%own+{128 * len(want)}], %r{index};")
                want.append(matrix.T if suffix else matrix)
    words = np.resize(rows.ravel().view(np.uint32), 32 * len(want))
    got = run("\n".join(lines), words).view(np.uint16).reshape(-1, 8, 8)
    np.testing.assert_array_equal(got, want)


def fragments(matrix):
    """A matrix of 16-bit values as 8 by 8 tiles: [tile row, tile column, lane] words."""
    tiles = matrix.reshape(-1, 8, matrix.shape[1] // 8, 8).transpose(0, 2, 1, 3)
    return np.ascontiguousarray(tiles).view(np.uint32).reshape(*tiles.shape[:2], 32)


@pytest.mark.parametrize(
    ("name", "dtype", "columns", "is_swizzled"),
    [("f16", np.float16, 24, False), ("bf16", ml_dtypes.bfloat16, 256, True)],
)
def test_wgmma_multiplies_with_the_bits_of_mma(name, dtype, columns, is_swizzled, run):
    random = np.random.default_rng(0)
    a = random.normal(size=(64, 64)).astype(dtype)
    b = random.normal(size=(columns, 64)).astype(dtype)
    if is_swizzled:  # Rows of 128 bytes. Piece p of row r is at place p ^ r % 8.
        rows = np.arange(columns)[:, None]
        image = b.reshape(columns, 8, 8)[rows, np.arange(8) ^ rows % 8]
        descriptor, step_bytes = 1 << 62 | 1024 >> 4 << 32 | 1 << 16, 32
    else:  # Whole 8 by 8 tiles, with k running fastest.
        image = fragments(b)
        descriptor, step_bytes = 1024 >> 4 << 32 | 128 >> 4 << 16, 256
    # Each thread's operands are rows of 128 words: [step, register], and [step, tile, register].
    a_words = fragments(a).reshape(4, 2, 4, 2, 32).transpose(2, 3, 1, 0, 4)
    b_words = np.tile(fragments(b).reshape(-1, 4, 2, 32).transpose(1, 0, 2, 3), 4)
    inputs = [image.ravel().view(np.uint32), a_words.ravel(), b_words.ravel()]
    a_at, b_at, sums_at = np.cumsum([each.nbytes for each in inputs])
    count = columns // 2
    lines = [f".reg .b32 %a<16>; .reg .f32 %d<{2 * count}>;", to_shared(a_at, 128)]
    lines += [f"ld.global.b32 %a{i}, [%own+{a_at + 512 * i}];" for i in range(16)]
    lines += [f"mov.b32 %d{i}, {-1 if i < count else 0};" for i in range(2 * count)]
    lines += ["wgmma.fence.sync.aligned;"]
    for step in range(4):
        lines.append(f"""{{ .reg .pred p; .reg .b64 b; setp.ne.b32 p, {step}, 0;
            shr.u64 b, %shared, 4; add.u64 b, b, {descriptor + step * step_bytes // 16};
            wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{name}.{name} {registers("d", count)},
            {registers("a", 4, 4 * step)}, b, {"p" if step < 2 else 1}, 1, 1, 0; }}""")
    lines += ["wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"]
    lines += [f"st.global.f32 [%own+{sums_at + 512 * i}], %d{i};" for i in range(count)]
    for index, (step, tile) in enumerate(np.ndindex(4, columns // 8)):
        sums = registers("d", 4, count + 4 * tile)
        lines.append(f"""ld.global.b32 %r0, [%own+{b_at + 1024 * index}];
            ld.global.b32 %r1, [%own+{b_at + 1024 * index + 512}];
            mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32
            {sums}, {registers("a", 4, 4 * step)}, {{%r0, %r1}}, {sums};""")
    lines += [f"st.global.f32 [%own+{sums_at + 512 * i}], %d{i};" for i in range(count, 2 * count)]
    words = run("\n".join(lines), np.concatenate([*inputs, np.zeros(256 * count)]), block=128)

    by_wgmma, by_mma = words[sums_at // 4 :].reshape(2, -1)
    np.testing.assert_array_equal(by_wgmma, by_mma)
    # From [tile, half, pair's element, warp, row, pair].
    got = by_wgmma.view(np.float32).reshape(-1, 2, 2, 4, 8, 4).transpose(3, 1, 4, 0, 5, 2)
    want = a.astype(np.float32) @ b.astype(np.float32).T
    np.testing.assert_allclose(got.reshape(64, columns), want, atol=1e-4)
