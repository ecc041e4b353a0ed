// atom, which returns the old value, and red, which does not. Lanes take their turns in order.
#include <stdio.h>

#include "access.h"
#include "lanewise.h"
#include "profile.h"

typedef u64 Update(u64 old, u64 b, u64 c);

static void update_memory(Warp *warp, const Instruction *instruction, Update *update) {
  const Opcode *opcode = instruction->opcode;
  bool has_result = opcode->operands[0] != 'm';
  const Operand *operands = instruction->operands + has_result;
  u32 size = opcode->element_bytes;
  u64 addresses[WARP_SIZE];
  compute_addresses(warp, operands[0], addresses);
  Plane result[2] = {0};
  FOR_LANES_IN(lane, warp->active) {
    char *place = opcode->space == SHARED
                      ? update_shared(warp, lane, addresses[lane], size)
                      : write_global(warp, lane, "global atomic", addresses[lane], size);
    u64 sources[2];
    for (int i = 0; i < 2; i++) {
      const Plane *source = planes_of(warp, operands[1 + i]);
      sources[i] = size == 8 ? read_u64(source, lane) : read_u32(source, lane);
    }
    u64 old = 0;
    memcpy(&old, place, size);
    u64 updated = update(old, sources[0], sources[1]);
    memcpy(place, &updated, size);
    write_u64(result, lane, old);
  }
  if (opcode->space == SHARED) {
    count_shared(warp, warp->active, addresses, size);
  } else {
    count_global(warp, STORE, warp->active, addresses, size);
  }
  if (has_result) write_result(warp, instruction->operands[0], result, size / 4);
}

static void add_atomics(const char *operation, int bytes, int num_sources, Handler *handler) {
  const char *sources = bytes == 8 ? "SS" : "ss";
  for (int is_shared = 0; is_shared < 2; is_shared++) {
    const char *space = is_shared ? ".shared" : "{,.global}";
    Opcode opcode = {.handler = handler,
                     .space = is_shared ? SHARED : GLOBAL,
                     .element_bytes = bytes,
                     .num_elements = 1};
    char names[64];
    snprintf(names, sizeof names, "atom%s.%s", space, operation);
    sprintf(opcode.operands, "%cm%.*s", bytes == 8 ? 'D' : 'd', num_sources, sources);
    add_opcode(names, opcode);
    if (num_sources > 1) continue;
    snprintf(names, sizeof names, "red%s.%s", space, operation);
    sprintf(opcode.operands, "m%.1s", sources);
    add_opcode(names, opcode);
  }
}

#define ATOMIC(...) DEFINE_ATOMIC(__COUNTER__, __VA_ARGS__)
#define DEFINE_ATOMIC(number, operation, T, num_sources, ...)                   \
  static u64 JOIN(update_, number)(u64 old_bits, u64 b_bits, u64 c_bits) {      \
    __attribute__((unused)) T old = old_bits, b = b_bits, c = c_bits;           \
    return __VA_ARGS__;                                                         \
  }                                                                             \
  static void JOIN(run_, number)(Warp *warp, const Instruction *instruction) {  \
    update_memory(warp, instruction, JOIN(update_, number));                    \
  }                                                                             \
  AT_LOAD(JOIN(add_, number)) {                                                 \
    add_atomics(operation, sizeof(T), num_sources, JOIN(run_, number));         \
  }

#define INTEGER_ATOMICS(N)                         \
  ATOMIC("add.{u,s}" #N, u##N, 1, old + b)         \
  ATOMIC("min.u" #N, u##N, 1, b < old ? b : old)   \
  ATOMIC("min.s" #N, s##N, 1, b < old ? b : old)   \
  ATOMIC("max.u" #N, u##N, 1, b > old ? b : old)   \
  ATOMIC("max.s" #N, s##N, 1, b > old ? b : old)   \
  ATOMIC("and.b" #N, u##N, 1, old & b)             \
  ATOMIC("or.b" #N, u##N, 1, old | b)              \
  ATOMIC("xor.b" #N, u##N, 1, old ^ b)             \
  ATOMIC("exch.b" #N, u##N, 1, b)                  \
  ATOMIC("cas.b" #N, u##N, 2, old == b ? c : old)

INTEGER_ATOMICS(32)
INTEGER_ATOMICS(64)
ATOMIC("inc.u32", u32, 1, old >= b ? 0 : old + 1)
ATOMIC("add.f32", u32, 1, bits_of_f32(f32_of_bits(old) + f32_of_bits(b)))
