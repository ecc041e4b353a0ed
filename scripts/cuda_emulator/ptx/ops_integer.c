// Integer arithmetic, logic and bit manipulation.
#include "lanewise.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef __int128 s128;
typedef unsigned __int128 u128;

// PTX leaves a division by zero unspecified, and it does not trap. Here it gives all ones.
#define ONE_WIDTH(N, DOUBLE)                                                  \
  OP2("add.{s,u}" #N, u##N, u##N, u##N, a + b)                                \
  OP2("sub.{s,u}" #N, u##N, u##N, u##N, a - b)                                \
  OP2("mul.lo.{s,u}" #N, u##N, u##N, u##N, a * b)                             \
  OP3("mad.lo.{s,u}" #N, u##N, u##N, u##N, u##N, a * b + c)                   \
  OP2("mul.hi.u" #N, u##N, u##N, u##N, (u##DOUBLE)a * b >> N)                 \
  OP2("mul.hi.s" #N, s##N, s##N, s##N, (s##DOUBLE)a * b >> N)                 \
  OP3("mad.hi.u" #N, u##N, u##N, u##N, u##N, ((u##DOUBLE)a * b >> N) + c)     \
  OP3("mad.hi.s" #N, s##N, s##N, s##N, s##N, ((s##DOUBLE)a * b >> N) + c)     \
  OP2("div.u" #N, u##N, u##N, u##N, b ? a / b : (u##N)-1)                     \
  OP2("rem.u" #N, u##N, u##N, u##N, b ? a % b : (u##N)-1)                     \
  OP2("div.s" #N, s##N, s##N, s##N, b == 0 ? -1 : b == -1 ? -a : a / b)       \
  OP2("rem.s" #N, s##N, s##N, s##N, b == 0 ? -1 : b == -1 ? 0 : a % b)        \
  OP1("neg.s" #N, s##N, s##N, -a)                                             \
  OP1("abs.s" #N, s##N, s##N, a < 0 ? -a : a)                                 \
  OP2("min.u" #N, u##N, u##N, u##N, MIN(a, b))                                \
  OP2("min.s" #N, s##N, s##N, s##N, MIN(a, b))                                \
  OP2("min.relu.s" #N, s##N, s##N, s##N, MAX(MIN(a, b), 0))                   \
  OP2("max.relu.s" #N, s##N, s##N, s##N, MAX(MAX(a, b), 0))                   \
  OP2("max.u" #N, u##N, u##N, u##N, MAX(a, b))                                \
  OP2("max.s" #N, s##N, s##N, s##N, MAX(a, b))                                \
  OP2("and.b" #N, u##N, u##N, u##N, a & b)                                    \
  OP2("or.b" #N, u##N, u##N, u##N, a | b)                                     \
  OP2("xor.b" #N, u##N, u##N, u##N, a ^ b)                                    \
  OP1("not.b" #N, u##N, u##N, ~a)                                             \
  OP1("cnot.b" #N, u##N, u##N, !a)                                            \
  OP2("shl.b" #N, u##N, u##N, u32, (a << (u##N)(b % N)) & -(u##N)(b < N))     \
  OP2("shr.{b,u}" #N, u##N, u##N, u32, (a >> (u##N)(b % N)) & -(u##N)(b < N)) \
  OP2("shr.s" #N, s##N, s##N, u32, a >> MIN(b, N - 1))

ONE_WIDTH(16, 32)
ONE_WIDTH(32, 64)
ONE_WIDTH(64, 128)

#define WIDENING(Narrow, Wide)                                \
  OP2("mul.wide." #Narrow, Wide, Narrow, Narrow, (Wide)a * b) \
  OP3("mad.wide." #Narrow, Wide, Narrow, Narrow, Wide, (Wide)a * b + c)

WIDENING(u16, u32)
WIDENING(s16, s32)
WIDENING(u32, u64)
WIDENING(s32, s64)

OP2("and.pred", pred, pred, pred, a & b)
OP2("or.pred", pred, pred, pred, a | b)
OP2("xor.pred", pred, pred, pred, a ^ b)
OP1("not.pred", pred, pred, !a)

static u64 low_bits(u32 count) { return count < 64 ? (1ull << count) - 1 : -1ull; }

// A field may run past the top of its value, and then it ends there.
static u64 extract_field(u64 value, u32 width, u8 start, u8 length, bool is_signed) {
  if (length == 0) return 0;
  u32 num_inside = start < width ? MIN(length, width - start) : 0;
  u64 field = num_inside ? value >> start & low_bits(num_inside) : 0;
  bool is_negative = is_signed && value >> MIN(start + length - 1u, width - 1) & 1;
  return is_negative ? field | ~low_bits(num_inside) : field;
}

static u64 insert_field(u64 field, u64 into, u8 start, u8 length) {
  if (start >= 64) return into;
  u64 mask = low_bits(length) << start;
  return (into & ~mask) | (field << start & mask);
}

static u64 reverse_bits(u64 value, int width) {
  u64 reversed = 0;
  for (int bit = 0; bit < width; bit++) reversed = reversed << 1 | (value >> bit & 1);
  return reversed;
}

static int highest_bit(u64 value) { return value ? 63 - __builtin_clzll(value) : -1; }

#define BIT_FIELDS(N)                                                     \
  OP3("bfe.u" #N, u##N, u##N, u32, u32, extract_field(a, N, b, c, false)) \
  OP3("bfe.s" #N, u##N, u##N, u32, u32, extract_field(a, N, b, c, true))  \
  OP4("bfi.b" #N, u##N, u##N, u##N, u32, u32, insert_field(a, b, c, e))   \
  OP1("brev.b" #N, u##N, u##N, reverse_bits(a, N))                        \
  OP1("popc.b" #N, u32, u##N, __builtin_popcountll(a))                    \
  OP1("clz.b" #N, u32, u##N, N - 1 - highest_bit(a))                      \
  OP1("bfind.u" #N, u32, u##N, highest_bit(a))                            \
  OP1("bfind.s" #N, u32, s##N, highest_bit(a < 0 ? ~a : a))

BIT_FIELDS(32)
BIT_FIELDS(64)

// Bit 4a + 2b + c of the table is the result for those bits of a, b and c.
static u32 look_up_logic(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; row++) {
    u32 matches = (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    result |= matches & -(table >> row & 1);
  }
  return result;
}

// A selector's low three bits choose a byte, and its fourth asks for that byte's sign instead.
INLINE u32 select_byte(u32 low, u32 high, u32 selector) {
  u32 byte = (selector & 4 ? high : low) >> (selector & 3) * 8 & 0xFF;
  return selector & 8 ? (byte >> 7) * 0xFF : byte;
}

INLINE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  return select_byte(low, high, selectors) | select_byte(low, high, selectors >> 4) << 8 |
         select_byte(low, high, selectors >> 8) << 16 |
         select_byte(low, high, selectors >> 12) << 24;
}

INLINE u64 joined(u32 low, u32 high) { return (u64)high << 32 | low; }

OP4("lop3.b32", u32, u32, u32, u32, u32, look_up_logic(a, b, c, e))
OP3("prmt.b32", u32, u32, u32, u32, permute_bytes(a, b, c))
OP3("shf.l.wrap.b32", u32, u32, u32, u32, joined(a, b) << c % 32 >> 32)
OP3("shf.r.wrap.b32", u32, u32, u32, u32, joined(a, b) >> c % 32)
OP3("shf.l.clamp.b32", u32, u32, u32, u32, joined(a, b) << MIN(c, 32) >> 32)
OP3("shf.r.clamp.b32", u32, u32, u32, u32, joined(a, b) >> MIN(c, 32))

#define BYTE_PRODUCT(A, B, shift) (A)(a >> shift) * (B)(b >> shift)
#define DOT_PRODUCT(types, A, B)                                                   \
  OP3("dp4a." types, u32, u32, u32, u32,                                           \
      c + BYTE_PRODUCT(A, B, 0) + BYTE_PRODUCT(A, B, 8) + BYTE_PRODUCT(A, B, 16) + \
          BYTE_PRODUCT(A, B, 24))

DOT_PRODUCT("u32.u32", u8, u8)
DOT_PRODUCT("u32.s32", u8, s8)
DOT_PRODUCT("s32.u32", s8, u8)
DOT_PRODUCT("s32.s32", s8, s8)
