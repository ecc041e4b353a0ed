// Moves and conversions.
#include <tgmath.h>

#include "lanewise.h"

OP1("mov.pred", pred, pred, a)
OP1("mov.{b16,u16,s16,b32,u32,s32,f32}", u32, u32, a)
OP1("mov.{b,u,s,f}64", u64, u64, a)
// A generic address of global memory is the same number as its global address.
OP1("cvta{,.to}.global.u64", u64, u64, a)

static void pack_32(Warp *warp, const Instruction *instruction) {
  const Plane *low = planes_of(warp, instruction->operands[1]);
  const Plane *high = planes_of(warp, instruction->operands[2]);
  Plane result;
  FOR_ALL_LANES(lane) result.lanes[lane] = read_u16(low, lane) | read_u32(high, lane) << 16;
  write_result(warp, instruction->operands[0], &result, 1);
}

static void unpack_32(Warp *warp, const Instruction *instruction) {
  const Plane whole = *planes_of(warp, instruction->operands[2]);
  for (int half = 0; half < 2; half++) {
    Plane result;
    FOR_ALL_LANES(lane) result.lanes[lane] = (u16)(whole.lanes[lane] >> 16 * half);
    write_result(warp, instruction->operands[half], &result, 1);
  }
}

static void pack_64(Warp *warp, const Instruction *instruction) {
  const Operand *operands = instruction->operands;
  Plane result[2] = {*planes_of(warp, operands[1]), *planes_of(warp, operands[2])};
  write_result(warp, operands[0], result, 2);
}

static void unpack_64(Warp *warp, const Instruction *instruction) {
  const Plane *whole = planes_of(warp, instruction->operands[2]);
  write_result(warp, instruction->operands[0], &whole[0], 1);
  write_result(warp, instruction->operands[1], &whole[1], 1);
}

AT_LOAD(add_packing) {
  add_opcode("mov.b32", (Opcode){"d{ss}", pack_32});
  add_opcode("mov.b32", (Opcode){"{dd}s", unpack_32});
  add_opcode("mov.b64", (Opcode){"D{ss}", pack_64});
  add_opcode("mov.b64", (Opcode){"{dd}S", unpack_64});
}

#define FROM_INTEGER(T)             \
  OP1("cvt.u8." #T, u8, T, a)       \
  OP1("cvt.s8." #T, s8, T, a)       \
  OP1("cvt.u16." #T, u16, T, a)     \
  OP1("cvt.s16." #T, s16, T, a)     \
  OP1("cvt.{u,s}32." #T, u32, T, a) \
  OP1("cvt.{u,s}64." #T, u64, T, a) \
  OP1("cvt.rn.f16." #T, f16, T, a)  \
  OP1("cvt.rn.f32." #T, f32, T, a)  \
  OP1("cvt.rn.f64." #T, f64, T, a)

FROM_INTEGER(u8)
FROM_INTEGER(s8)
FROM_INTEGER(u16)
FROM_INTEGER(s16)
FROM_INTEGER(u32)
FROM_INTEGER(s32)
FROM_INTEGER(u64)
FROM_INTEGER(s64)

// A conversion to an integer saturates. NaN gives 0, unless either side has 64 bits. Then it gives
// the top bit alone.
#define TO_INTEGER(mode, rounded, F, T, lowest, highest)                               \
  OP1("cvt." mode "." #T "." #F, T, F,                                                 \
      a != a ? (T)(sizeof(F) == 8 || sizeof(T) == 8 ? 1ull << (8 * sizeof(T) - 1) : 0) \
      : rounded(a) >= (F)highest ? highest                                             \
      : rounded(a) <= (F)lowest  ? lowest                                              \
                                 : (T)rounded(a))

#define ROUNDING(mode, rounded, F)                        \
  OP1("cvt." mode "." #F "." #F, F, F, rounded(a))        \
  TO_INTEGER(mode, rounded, F, u16, 0, UINT16_MAX)        \
  TO_INTEGER(mode, rounded, F, s16, INT16_MIN, INT16_MAX) \
  TO_INTEGER(mode, rounded, F, u32, 0, UINT32_MAX)        \
  TO_INTEGER(mode, rounded, F, s32, INT32_MIN, INT32_MAX) \
  TO_INTEGER(mode, rounded, F, u64, 0, UINT64_MAX)        \
  TO_INTEGER(mode, rounded, F, s64, INT64_MIN, INT64_MAX)

ROUNDING("rzi", trunc, f32)
ROUNDING("rni", nearbyint, f32)
ROUNDING("rmi", floor, f32)
ROUNDING("rpi", ceil, f32)
ROUNDING("rzi", trunc, f64)

OP1("cvt.sat.f32.f32", f32, f32, a > 1 ? 1 : a > 0 ? a : 0)
OP1("cvt.f64.f32", f64, f32, a)
OP1("cvt.rn.f32.f64", f32, f64, a)
OP1("cvt.f32.f16", f32, f16, a)
OP1("cvt.f32.bf16", f32, bf16, a)
OP1("cvt.rn.f16.f32", f16, f32, a)
OP1("cvt.rn.bf16.f32", bf16, f32, a)
OP2("cvt.rn.f16x2.f32", u32, f32, f32, bits_of_f16(a) << 16 | bits_of_f16(b))
OP2("cvt.rn.bf16x2.f32", u32, f32, f32, bits_of_bf16(a) << 16 | bits_of_bf16(b))

// .satfinite gives the largest finite value in place of an infinity.
INLINE u32 saturated(u32 bits, u32 infinity) { return bits - ((bits & 0x7FFF) == infinity); }
INLINE u32 finite_f16(f32 value) { return saturated(bits_of_f16(value), 0x7C00); }
INLINE u32 finite_bf16(f32 value) { return saturated(bits_of_bf16(value), 0x7F80); }

OP1("cvt.rn.satfinite.f16.f32", u32, f32, finite_f16(a))
OP1("cvt.rn.satfinite.bf16.f32", u32, f32, finite_bf16(a))
OP2("cvt.rn.satfinite.f16x2.f32", u32, f32, f32, finite_f16(a) << 16 | finite_f16(b))
OP2("cvt.rn.satfinite.bf16x2.f32", u32, f32, f32, finite_bf16(a) << 16 | finite_bf16(b))
