// Loads and stores.
#include <stdio.h>

#include "access.h"
#include "lanewise.h"
#include "profile.h"

enum { UNSIGNED, SIGNED };

// Each parameter has a slot of 8 bytes.
INLINE const char *read_param(Warp *warp, int lane, u64 address, u32 size) {
  const Launch *launch = warp->machine->launch;
  u64 index = address / 8;
  if (index >= (u64)launch->kernel->num_params ||
      address % 8 + size > launch->kernel->param_bytes[index]) {
    fault(warp, lane, BAD_ADDRESS, "a load of %u bytes is out of its parameter's bounds", size);
  }
  return (const char *)launch->params + address;
}

// Gives each lane a pointer to the bytes that it reads. An inactive lane gets zeros.
static void read_memory(Warp *warp, Space space, Operand address, u32 size,
                        const char *data[WARP_SIZE]) {
  static const _Alignas(16) char zeros[MAX_ACCESS_BYTES];
  u64 addresses[WARP_SIZE];
  compute_addresses(warp, address, addresses);
  FOR_LANES_IN(lane, ~warp->active) data[lane] = zeros;
  if (space == SHARED) {
    FOR_LANES_IN(lane, warp->active) data[lane] = read_shared(warp, lane, addresses[lane], size);
    count_shared(warp, warp->active, addresses, size);
  } else if (space == PARAM) {
    FOR_LANES_IN(lane, warp->active) data[lane] = read_param(warp, lane, addresses[lane], size);
  } else {
    FOR_LANES_IN(lane, warp->active) {
      check_alignment(warp, lane, "global load", addresses[lane], size);
      data[lane] = read_global(warp, lane, space, addresses[lane], size);
    }
    count_global(warp, LOAD, warp->active, addresses, size);
  }
}

static void write_memory(Warp *warp, Space space, Operand address, u32 size,
                         char data[WARP_SIZE][MAX_ACCESS_BYTES]) {
  u64 addresses[WARP_SIZE];
  compute_addresses(warp, address, addresses);
  if (space == SHARED) {
    FOR_LANES_IN(lane, warp->active) write_shared(warp, lane, addresses[lane], size, data[lane]);
    count_shared(warp, warp->active, addresses, size);
  } else {
    FOR_LANES_IN(lane, warp->active) {
      memcpy(write_global(warp, lane, "global store", addresses[lane], size), data[lane], size);
    }
    count_global(warp, STORE, warp->active, addresses, size);
  }
}

#define GATHER(T) FOR_ALL_LANES(lane) write_##T(result, lane, ((const T *)data[lane])[element])

static void load(Warp *warp, const Instruction *instruction) {
  const Opcode *opcode = instruction->opcode;
  const char *data[WARP_SIZE];
  read_memory(warp, opcode->space, instruction->operands[opcode->num_elements],
              opcode->num_elements * opcode->element_bytes, data);
  bool is_signed = opcode->variant == SIGNED;
  for (int element = 0; element < opcode->num_elements; element++) {
    Plane result[2];
    switch (opcode->element_bytes) {
      case 1: if (is_signed) GATHER(s8); else GATHER(u8); break;
      case 2: if (is_signed) GATHER(s16); else GATHER(u16); break;
      case 4: GATHER(u32); break;
      default: GATHER(u64);
    }
    Operand destination = instruction->operands[element];
    if (destination.is_wide && opcode->element_bytes < 8) {
      FOR_ALL_LANES(lane) result[1].lanes[lane] = is_signed ? read_s32(result, lane) >> 31 : 0;
    }
    write_result(warp, destination, result, destination.is_wide ? 2 : 1);
  }
}

#define SCATTER(T) FOR_ALL_LANES(lane)((T *)data[lane])[element] = read_##T(source, lane)

static void store(Warp *warp, const Instruction *instruction) {
  const Opcode *opcode = instruction->opcode;
  _Alignas(16) char data[WARP_SIZE][MAX_ACCESS_BYTES];
  for (int element = 0; element < opcode->num_elements; element++) {
    const Plane *source = planes_of(warp, instruction->operands[1 + element]);
    switch (opcode->element_bytes) {
      case 1: SCATTER(u8); break;
      case 2: SCATTER(u16); break;
      case 4: SCATTER(u32); break;
      default: SCATTER(u64);
    }
  }
  write_memory(warp, opcode->space, instruction->operands[0],
               opcode->num_elements * opcode->element_bytes, data);
}

// Adds one access in every element type and vector length. `operands` has %s for the values.
static void add_accesses(const char *prefix, const char *operands, Space space, Handler *handler) {
  for (int bytes = 1; bytes <= 8; bytes *= 2) {
    for (int count = 1; count <= 4 && count * bytes <= MAX_ACCESS_BYTES; count *= 2) {
      const char *narrow = handler == load ? "eeee" : "ssss";
      const char *wide = handler == load ? "DDDD" : "SSSS";
      char values[8];
      snprintf(values, sizeof values, count > 1 ? "{%.*s}" : "%.*s", count,
               bytes == 8 ? wide : narrow);
      Opcode opcode = {
          .handler = handler, .space = space, .element_bytes = bytes, .num_elements = count};
      snprintf(opcode.operands, sizeof opcode.operands, operands, values);

      const char *vector = count == 4 ? ".v4" : count == 2 ? ".v2" : "";
      char names[200];
      snprintf(names, sizeof names, "%s%s.{b,u,f}%d", prefix, vector, 8 * bytes);
      add_opcode(names, opcode);
      opcode.variant = SIGNED;
      snprintf(names, sizeof names, "%s%s.s%d", prefix, vector, 8 * bytes);
      add_opcode(names, opcode);
    }
  }
}

// Without cvta.shared, which is not in the table, a generic address can only be of global memory.
AT_LOAD(add_loads_and_stores) {
  add_accesses("ld{,.global}", "%sm", GLOBAL, load);
  add_accesses("ld.global.nc", "%sm", GLOBAL_NON_COHERENT, load);
  add_accesses("ld.shared", "%sm", SHARED, load);
  add_accesses("ld.param", "%sm", PARAM, load);
  add_accesses("st{,.global}", "m%s", GLOBAL, store);
  add_accesses("st.shared", "m%s", SHARED, store);
}
