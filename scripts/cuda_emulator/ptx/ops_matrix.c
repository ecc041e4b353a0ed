// The tensor cores' instructions: mma, wgmma and ldmatrix.
#include <stdio.h>

#include "access.h"
#include "lanewise.h"
#include "profile.h"

enum { F16, BF16 };  // The variants of mma and wgmma.

typedef f32 Row __attribute__((vector_size(8 * sizeof(f32))));

// D = A B + C, where A is 16 by 16, and B, C and D are 16 by 8. The layout is that of the PTX ISA's
// "Matrix Fragments for mma.m16n8k16 with floating point type". With group = lane / 4 and
// pair = lane % 4, a lane holds:
//   in register r of A:  row group + 8 (r % 2), columns 2 pair + 8 (r / 2) and the next
//   in register r of B:  column group, rows 2 pair + 8 r and the next
//   in register r of C:  row group + 8 (r / 2), column 2 pair + r % 2
// The products are added in order in f32. The ISA leaves the order and the rounding unspecified.
// With no registers for C, it is zero.
INLINE void multiply_tiles(Warp *warp, const Operand *d_registers, const Operand *a_registers,
                           const Plane b_fragment[2], const Operand *c_registers,
                           f32 (*decode)(u32)) {
  // Each of these is an 8 by 8 tile, with a row of 8 values for each group.
  f32 a[4][64];
  f32 b_transposed[2][64];
  union {
    f32 values[2][64];
    Row rows[2][8];
  } sums;
  for (int r = 0; r < 6; r++) {
    const Plane *pairs = r < 4 ? planes_of(warp, a_registers[r]) : &b_fragment[r - 4];
    f32 *tile = r < 4 ? a[r] : b_transposed[r - 4];
    FOR_ALL_LANES(lane) {
      tile[2 * lane] = decode(pairs->lanes[lane]);
      tile[2 * lane + 1] = decode(pairs->lanes[lane] >> 16);
    }
  }
  if (!c_registers) memset(&sums, 0, sizeof sums);
  for (int half = 0; c_registers && half < 2; half++) {
    const Plane *even = planes_of(warp, c_registers[2 * half]);
    const Plane *odd = planes_of(warp, c_registers[2 * half + 1]);
    FOR_ALL_LANES(lane) {
      sums.values[half][2 * lane] = read_f32(even, lane);
      sums.values[half][2 * lane + 1] = read_f32(odd, lane);
    }
  }

  Row b[16];
  for (int k = 0; k < 16; k++) {
    const f32 *column = &b_transposed[k / 8][k % 8];
    b[k] = (Row){column[0],  column[8],  column[16], column[24],
                 column[32], column[40], column[48], column[56]};
  }
  for (int half = 0; half < 2; half++) {
    Row rows[8];
    memcpy(rows, sums.rows[half], sizeof rows);
    for (int k = 0; k < 16; k++) {
      for (int row = 0; row < 8; row++) rows[row] += a[half + k / 8 * 2][8 * row + k % 8] * b[k];
    }
    memcpy(sums.rows[half], rows, sizeof rows);
  }

  for (int half = 0; half < 2; half++) {
    Plane even;
    Plane odd;
    FOR_ALL_LANES(lane) {
      write_f32(&even, lane, sums.values[half][2 * lane]);
      write_f32(&odd, lane, sums.values[half][2 * lane + 1]);
    }
    write_result(warp, d_registers[2 * half], &even, 1);
    write_result(warp, d_registers[2 * half + 1], &odd, 1);
  }
}

static void multiply(Warp *warp, const Operand *d, const Operand *a, const Plane b[2],
                     const Operand *c) {
  if (warp->machine->launch->sampling.num_whole) {
    for (int i = 0; i < 4; i++) *planes_of(warp, d[i]) = (Plane){0};
  } else if (warp->current->opcode->variant == BF16) {
    multiply_tiles(warp, d, a, b, c, bf16_of_bits);
  } else {
    multiply_tiles(warp, d, a, b, c, f16_of_bits);
  }
}

static void mma(Warp *warp, const Instruction *instruction) {
  const Operand *operands = instruction->operands;
  count_matrix(warp, 1);
  Plane b[2] = {*planes_of(warp, operands[8]), *planes_of(warp, operands[9])};
  multiply(warp, operands, operands + 4, b, operands + 10);
}

// Lanes 8 m to 8 m + 7 give the addresses of the rows of matrix m. A lane receives columns
// 2 (lane % 4) and the next of row lane / 4, of each matrix or of its transpose.
static void load_matrices(Warp *warp, const Instruction *instruction) {
  int num_matrices = instruction->num_operands - 1;
  bool is_transposed = instruction->opcode->variant;
  u64 addresses[WARP_SIZE];
  compute_addresses(warp, instruction->operands[num_matrices], addresses);
  count_shared(warp, (1ull << 8 * num_matrices) - 1, addresses, MATRIX_ROW_BYTES);
  for (int matrix = 0; matrix < num_matrices; matrix++) {
    u16 rows[8][8];
    for (int row = 0; row < 8; row++) {
      int lane = 8 * matrix + row;
      memcpy(rows[row], read_matrix_row(warp, lane, addresses[lane]), MATRIX_ROW_BYTES);
    }
    Plane *result = planes_of(warp, instruction->operands[matrix]);
    if (is_transposed) {
      FOR_ALL_LANES(lane) {
        result->lanes[lane] = rows[lane % 4 * 2][lane / 4] | rows[lane % 4 * 2 + 1][lane / 4] << 16;
      }
    } else {
      memcpy(result, rows, sizeof rows);
    }
  }
}

// wgmma. Each of a warpgroup's four warps multiplies its own 16 rows of A, and holds A and each 8
// columns of D as mma does. The result is written at once, but B counts as being read until the
// wait.

// The PTX ISA's "Matrix Descriptor Format", for a K-major matrix.
typedef struct {
  u32 start;
  u32 half_stride;   // From the first 8 values of k to the second.
  u32 column_stride;
  u32 tile_stride;   // From 8 columns to the next 8.
  u32 swizzle_mask;  // These bits of an address are XORed with those three places higher.
} Descriptor;

static u64 uniform_value(Warp *warp, Operand operand, const char *name) {
  const Plane *planes = planes_of(warp, operand);
  u64 first = operand.is_wide ? read_u64(planes, 0) : read_u32(planes, 0);
  FOR_ALL_LANES(lane) {
    if ((operand.is_wide ? read_u64(planes, lane) : read_u32(planes, lane)) != first) {
      fault(warp, lane, UNDEFINED_BEHAVIOUR, "wgmma's %s differs between lanes", name);
    }
  }
  return first;
}

static Descriptor read_descriptor(Warp *warp, Operand operand) {
  u64 bits = uniform_value(warp, operand, "descriptor");
  if (bits & ~0xC0003FFF3FFF3FFFull) {
    fault(warp, 0, UNDEFINED_BEHAVIOUR,
          "wgmma's descriptor %#lx has reserved bits, or a base offset, which the emulator lacks",
          bits);
  }
  static const u32 ROW_BYTES[] = {16, 128, 64, 32};  // By swizzle mode.
  u32 row_bytes = ROW_BYTES[bits >> 62];
  Descriptor descriptor = {.start = (bits & 0x3FFF) << 4,
                           .half_stride = bits >> 62 ? 16 : (bits >> 16 & 0x3FFF) << 4,
                           .column_stride = row_bytes,
                           .tile_stride = (bits >> 32 & 0x3FFF) << 4,
                           .swizzle_mask = row_bytes - 16};
  if (descriptor.start >> 3 & descriptor.swizzle_mask) {
    fault(warp, 0, MISALIGNED,
          "wgmma's matrix at %#x is misaligned: its swizzle repeats every %u bytes",
          descriptor.start, 8 * row_bytes);
  }
  return descriptor;
}

static void check_wgmma(Warp *warp, const Operand *options) {
  const u32 *block = warp->machine->launch->block;
  if ((warp->first_thread | 127) >= block[0] * block[1] * block[2]) {
    fault(warp, 0, UNDEFINED_BEHAVIOUR, "wgmma needs a whole warpgroup of 128 threads");
  }
  if (!warp->has_wgmma_fence) {
    fault(warp, 0, UNDEFINED_BEHAVIOUR, "the first wgmma has no wgmma.fence before it");
  }
  // The signs of A and B, and whether B is transposed.
  static const u32 PLAIN_OPTIONS[] = {1, 1, 0};
  for (int i = 0; i < 3; i++) {
    if (read_u32(planes_of(warp, options[i]), 0) != PLAIN_OPTIONS[i]) {
      fault(warp, 0, UNDEFINED_BEHAVIOUR, "the emulator's wgmma cannot negate or transpose");
    }
  }
}

static void wgmma(Warp *warp, const Instruction *instruction) {
  const Operand *d = instruction->operands;
  const Operand *a = d + instruction->num_operands - 9;
  check_wgmma(warp, a + 6);
  count_matrix(warp, (a - d) / 4);
  Descriptor descriptor = read_descriptor(warp, a[4]);
  bool accumulates = (uniform_value(warp, a[5], "scale-d") != 0) != a[5].is_negated;
  WgmmaQueue *queue = &warp->machine->wgmmas[warp->first_thread / WARP_SIZE];
  for (u32 tile_start = descriptor.start; d < a; d += 4, tile_start += descriptor.tile_stride) {
    Plane b[2];
    for (int half = 0; half < 2; half++) {
      for (int column = 0; column < 8; column++) {
        u32 address =
            tile_start + column * descriptor.column_stride + half * descriptor.half_stride;
        address ^= address >> 3 & descriptor.swizzle_mask;
        memcpy(&b[half].lanes[4 * column], begin_wgmma_read(warp, address), MATRIX_ROW_BYTES);
        APPEND(queue->pending, (PendingRead){queue->num_groups, address});
      }
    }
    multiply(warp, d, a, b, accumulates ? d : NULL);
  }
}

static void fence_wgmma(Warp *warp, const Instruction *instruction) {
  warp->has_wgmma_fence = true;
}

static void commit_wgmmas(Warp *warp, const Instruction *instruction) {
  warp->machine->wgmmas[warp->first_thread / WARP_SIZE].num_groups++;
}

static void wait_for_wgmmas(Warp *warp, const Instruction *instruction) {
  WgmmaQueue *queue = &warp->machine->wgmmas[warp->first_thread / WARP_SIZE];
  u32 num_groups_left = read_u32(planes_of(warp, instruction->operands[0]), 0);
  u32 count = 0;
  for (; count < queue->pending.length; count++) {
    PendingRead read = queue->pending.items[count];
    if (read.group + num_groups_left >= queue->num_groups) break;
    finish_wgmma_read(warp, read.address);
  }
  DROP_FIRST(queue->pending, count);
}

static void add_multiplies(const char *type, int variant) {
  char name[100];
  snprintf(name, sizeof name, "mma.sync.aligned.m16n8k16.row.col.f32.%s.%s.f32", type, type);
  add_opcode(name, (Opcode){"{dddd}{ssss}{ss}{ssss}", mma, COLLECTIVE, variant, .target = 80});
  for (int columns = 8; columns <= 256; columns += 8) {
    Opcode opcode = {"{", wgmma, COLLECTIVE, variant, .target = SM_90A};
    memset(opcode.operands + 1, 'd', columns / 2);
    strcat(opcode.operands, "}{ssss}Spiii");
    snprintf(name, sizeof name, "wgmma.mma_async.sync.aligned.m64n%dk16.f32.%s.%s", columns, type,
             type);
    add_opcode(name, opcode);
  }
}

AT_LOAD(add_matrix_opcodes) {
  add_multiplies("f16", F16);
  add_multiplies("bf16", BF16);
  add_opcode("wgmma.fence.sync.aligned", (Opcode){"", fence_wgmma, COLLECTIVE, .target = SM_90A});
  add_opcode("wgmma.commit_group.sync.aligned",
             (Opcode){"", commit_wgmmas, COLLECTIVE, .target = SM_90A});
  add_opcode("wgmma.wait_group.sync.aligned",
             (Opcode){"i", wait_for_wgmmas, COLLECTIVE, .target = SM_90A});
  for (int count = 1; count <= 4; count *= 2) {
    for (int is_transposed = 0; is_transposed < 2; is_transposed++) {
      Opcode opcode = {"", load_matrices, COLLECTIVE, is_transposed, .target = 75};
      sprintf(opcode.operands, "{%.*s}m", count, "dddd");
      char names[100];
      snprintf(names, sizeof names, "ldmatrix.sync.aligned.{m8n8.x%d%s,x%d%s.m8n8}.shared.b16",
               count, is_transposed ? ".trans" : "", count, is_transposed ? ".trans" : "");
      add_opcode(names, opcode);
    }
  }
}
