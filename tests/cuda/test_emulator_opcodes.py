"""The interpreter's arithmetic, at the edges where the PTX ISA differs from C."""

import subprocess

import ml_dtypes
import numpy as np
import pytest

from tests.cuda.programs import kernel, output
from tests.export.kernels.test_gpu_targets import PTXAS
from tests.support import needs

NAN = "0f7FC00000"
INFINITY = "0f7F800000"
ONE = "0f3F800000"
MINUS_ZERO = "0f80000000"

# Instructions, and what they leave in %r0, or in %rd0 if they name it. The answers are worked out
# from the PTX ISA's definitions.
ANSWERS = {
    "abs.s32 %r0, -5": 5,
    "min.s32 %r0, -1, 1": -1,
    "min.u32 %r0, -1, 1": 1,
    "max.s64 %rd0, -1, 0x100000000": 1 << 32,
    "mul.hi.s32 %r0, -2, 3": -1,
    "mul.hi.u32 %r0, -2, 3": 2,
    "mul.hi.u64 %rd0, -1, 5": 4,
    "mul.wide.s32 %rd0, -2, 3": -6,
    "mad.wide.u32 %rd0, -1, 2, 3": 0x200000001,
    "mul.wide.u16 %r0, 0xFFFF, 0xFFFF": 0xFFFE0001,
    "div.s32 %r0, -7, 2": -3,
    "rem.s32 %r0, -7, 2": -1,
    "div.s32 %r0, 0x80000000, -1": 0x80000000,
    "shl.b32 %r0, 1, 32": 0,
    "shl.b64 %rd0, 1, 40": 1 << 40,
    "shr.u32 %r0, -1, 33": 0,
    "shr.s32 %r0, -8, 99": -1,
    "shr.s16 %h0, 0x8000, 4; cvt.u32.u16 %r0, %h0": 0xF800,
    "shf.l.wrap.b32 %r0, 0xAB000000, 0xCD, 40": 0xCDAB,
    "shf.r.clamp.b32 %r0, 1, 2, 40": 2,
    "clz.b32 %r0, 0": 32,
    "clz.b64 %r0, 0x100": 55,
    "popc.b64 %r0, -1": 64,
    "brev.b32 %r0, 3": 0xC0000000,
    "bfind.s32 %r0, -5": 2,
    "bfind.u32 %r0, 0": -1,
    "bfe.u32 %r0, 0xABCD1234, 12, 8": 0xD1,
    "bfe.s32 %r0, 0xABCD1234, 12, 8": -0x2F,
    "bfe.s32 %r0, 0xABCD1234, 28, 8": -6,
    "bfe.s32 %r0, -1, 4, 0": 0,
    "bfi.b32 %r0, 0xFF5, 0x11111111, 28, 8": 0x51111111,
    "lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x6A": 0x6A,
    "prmt.b32 %r0, 0x33228100, 0x77665544, 0x9417": 0xFF448177,
    "dp4a.s32.u32 %r0, 0x01FF0002, 0x03FF0004, 1000": 1000 + 3 - 255 + 8,
    "mov.b32 %r1, 0x80; cvt.s64.s8 %rd0, %r1": -128,
    "mov.b32 %r1, 0x12345678; mov.b32 {%h0, %h1}, %r1; mov.b32 %r0, {%h1, %h0}": 0x56781234,
    "mov.b64 %rd1, 0x500000006; { .reg .b32 low; mov.b64 {low, %r0}, %rd1; }": 5,
    "st.shared.b8 [%shared], 0xFE; ld.shared.s8 %rd0, [%shared]": -2,
    "st.shared.b16 [%shared], 0xFFFE; ld.shared.u16 %rd0, [%shared]": 0xFFFE,
    f"min.f32 %r0, {NAN}, {ONE}": 0x3F800000,
    f"max.f32 %r0, {ONE}, {NAN}": 0x3F800000,
    f"min.f32 %r0, 0f00000000, {MINUS_ZERO}": 0x80000000,
    f"max.f32 %r0, {MINUS_ZERO}, 0f00000000": 0,
    f"copysign.f32 %r0, {MINUS_ZERO}, {ONE}": 0xBF800000,
    "fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002": 0x28800000,
    "ex2.approx.f32 %r0, 0f40400000": 0x41000000,
    "ex2.approx.ftz.f32 %r0, 0fC3020000": 0,
    f"cvt.rzi.s32.f32 %r0, {NAN}": 0,
    f"cvt.rzi.s32.f32 %r0, {INFINITY}": 0x7FFFFFFF,
    "cvt.rzi.u32.f32 %r0, 0fBFC00000": 0,
    "cvt.rni.s32.f32 %r0, 0f40200000": 2,
    "cvt.rmi.f32.f32 %r0, 0fBFC00000": 0xC0000000,
    "cvt.rn.f32.u32 %r0, -1": 0x4F800000,
    f"cvt.rn.f16x2.f32 %r0, {ONE}, 0fC0000000": 0x3C00C000,
    # 683 times 3 is halfway between two f16 values, and the smallest subnormal breaks the tie.
    "mov.b32 %r1, 0x6156; mov.b32 %r2, 0x4200; mov.b32 %r3, 1;"
    "fma.rn.f16x2 %r0, %r1, %r2, %r3": 0x6801,
    f"setp.ne.f32 %p0, {NAN}, {ONE}; selp.b32 %r0, 1, 2, %p0": 2,
    f"setp.ltu.f32 %p0, {NAN}, {ONE}; selp.b32 %r0, 1, 2, %p0": 1,
    "setp.eq.b32 %p1, 0, 0; setp.lt.xor.s32 %p0, -1, 0, !%p1; selp.b32 %r0, 1, 2, %p0": 1,
    "mov.b32 %r0, 1; setp.eq.b32 %p0, 0, 0; @!%p0 mov.b32 %r0, 2": 1,
    f"cvt.rn.bf16x2.f32 %r0, {ONE}, 0fC0018000": 0x3F80C002,
    f"cvt.rn.satfinite.f16x2.f32 %r0, {INFINITY}, 0fC7800000": 0x7BFFFBFF,
    f"cvt.rn.satfinite.bf16x2.f32 %r0, {NAN}, {INFINITY}": 0x7FFF7F7F,
    "mov.b32 %r0, 0; { again: add.s32 %r0, %r0, 2; setp.lt.s32 %p0, %r0, 3; @%p0 bra again; }"
    "{ bra again; mov.b32 %r0, 0; again: add.s32 %r0, %r0, 1; }": 5,
    "st.global.b32 [%base+4088], 5; atom.acq_rel.gpu.global.add.u32 %r0, [%base+4088], 2": 5,
    "fence.acq_rel.gpu; membar.gl; ld.volatile.global.b32 %r0, [%base+4088]": 7,
    "atom.global.inc.u32 %r1, [%base+4088], 7; ld.global.cg.b32 %r0, [%base+4088]": 0,
    "red.global.min.s32 [%base+4088], -3; ld.acquire.gpu.global.b32 %r0, [%base+4088]": -3,
    "atom.global.cas.b32 %r1, [%base+4088], -3, 9; atom.global.exch.b32 %r0, [%base+4088], 1": 9,
    "st.shared.b64 [%shared], 0xFFFFFFFF; red.shared.add.u64 [%shared], 1;"
    "ld.volatile.shared.b64 %rd0, [%shared]": 1 << 32,
    f"st.shared.f32 [%shared], {ONE}; atom.shared.add.f32 %r1, [%shared], {ONE};"
    "ld.shared.b32 %r0, [%shared]": 0x40000000,
    "prefetch.global.L2 [%base]; ld.global.nc.L1::no_allocate.L2::256B.b32 %r0, [%base+4080]": 0,
}


def answers_kernel():
    lines = []
    for index, code in enumerate(ANSWERS):
        result = "b64 [%base+{}], %rd0" if "%rd0" in code else "b32 [%base+{}], %r0"
        lines.append(code if code.endswith("; }") else f"{code};")
        lines.append(f"st.global.{result.format(8 * index)};")
    return kernel("\n".join(lines))


def test_the_edges_of_each_opcode():
    program = f"""
        host, words = pinned_words(1024)
        launch(load({answers_kernel()!r}), stream, host, block=1)
        call("cuCtxSynchronize")
        print(*(c_uint64 * {len(ANSWERS)}).from_address(host))
    """
    got = dict(zip(ANSWERS, map(int, output(program)), strict=True))
    assert got == {code: n % 2 ** (64 if "%rd0" in code else 32) for code, n in ANSWERS.items()}


def test_those_instructions_are_real_ptx(tmp_path):
    needs(PTXAS, "ptxas")
    (tmp_path / "test.ptx").write_text(answers_kernel())
    subprocess.run([PTXAS, "-arch=sm_90", "test.ptx"], cwd=tmp_path, check=True)


def mapped(instructions, words, folder):
    """Runs instructions from %r1 to %r0 on each word. Their number is a multiple of 64."""
    body = f"""
        mov.u32 %r2, %ctaid.x; mad.wide.u32 %rd0, %r2, 256, %own;
        ld.global.b32 %r1, [%rd0]; {instructions} st.global.b32 [%rd0], %r0;
    """
    path = folder / "words"
    words.astype(np.uint32).tofile(path)
    program = f"""
        host, words = pinned_words({len(words)})
        open({str(path)!r}, "rb").readinto(words)
        launch(load({kernel(body)!r}), stream, host, grid={len(words) // 64})
        call("cuCtxSynchronize")
        open({str(path)!r}, "wb").write(words)
    """
    output(program)
    return np.fromfile(path, np.uint32)


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
@np.errstate(all="ignore")
def test_16_bit_floats_convert_as_in_numpy(name, dtype, tmp_path):
    every = np.arange(1 << 16, dtype=np.uint16)
    widened = mapped(f"cvt.u16.u32 %h0, %r1; cvt.f32.{name} %r0, %h0;", every, tmp_path)
    np.testing.assert_array_equal(widened.view(np.float32), every.view(dtype).astype(np.float32))

    # Every exponent and sign, with low bits that are at a tie, or next to one, in either type.
    low = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000]
    floats = (every.astype(np.uint32)[:, None] << 16 | np.uint32(low)).ravel().view(np.float32)
    code = f"cvt.rn.{name}.f32 %h0, %r1; cvt.u32.u16 %r0, %h0;"
    rounded = mapped(code, floats.view(np.uint32), tmp_path)
    want = np.where(np.isnan(floats), 0x7FFF, floats.astype(dtype).view(np.uint16))
    np.testing.assert_array_equal(rounded, want)
