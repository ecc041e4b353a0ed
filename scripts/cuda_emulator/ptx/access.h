// One lane's checked access to global or shared memory. Each faults if the access breaks a rule.
#pragma once

#include "types.h"

enum { MATRIX_ROW_BYTES = 16 };  // A row of an 8 by 8 matrix of 16-bit values.

INLINE void compute_addresses(const Warp *warp, Operand operand, u64 addresses[WARP_SIZE]) {
  const Plane *base = planes_of(warp, operand);
  if (operand.is_wide) {
    FOR_ALL_LANES(lane) addresses[lane] = read_u64(base, lane) + operand.offset;
  } else {
    FOR_ALL_LANES(lane) addresses[lane] = (u32)(read_u32(base, lane) + operand.offset);
  }
}

INLINE void check_alignment(Warp *warp, int lane, const char *what, u64 address, u32 size) {
  if (address & (size - 1)) {
    fault(warp, lane, MISALIGNED, "misaligned %s of %u bytes at %#lx", what, size, address);
  }
}

// global_memory.c

void begin_writes(Machine *machine);  // For a new launch.
// The caller checks the alignment, since cp.async may read less than it is aligned to.
const char *read_global(Warp *warp, int lane, Space space, u64 address, u32 size);
// Returns where the caller is to write.
char *write_global(Warp *warp, int lane, const char *what, u64 address, u32 size);
void check_prefetch(Warp *warp, int lane, u64 address, u32 size);

// shared_memory.c

void reset_shared(Machine *machine);  // For a new block.
const char *read_shared(Warp *warp, int lane, u64 address, u32 size);
const char *read_matrix_row(Warp *warp, int lane, u64 address);  // Several lanes receive it.
void write_shared(Warp *warp, int lane, u64 address, u32 size, const char *data);
char *update_shared(Warp *warp, int lane, u64 address, u32 size);  // For an atomic.
void begin_copy(Warp *warp, int lane, u64 address, u32 size);
void finish_copy(Warp *warp, int lane, const PendingCopy *copy);
const char *begin_wgmma_read(Warp *warp, u32 address);  // Of one matrix row.
void finish_wgmma_read(Warp *warp, u32 address);
