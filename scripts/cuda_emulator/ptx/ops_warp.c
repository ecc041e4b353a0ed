// Control flow, which execute.c carries out, and the instructions that pass values between lanes.
#include "lanewise.h"

// The last operand of each of these instructions is the mask of the lanes that take part.
static void check_whole_warp(Warp *warp, const Instruction *instruction) {
  const Plane *mask = planes_of(warp, instruction->operands[instruction->num_operands - 1]);
  FOR_ALL_LANES(lane) {
    if (mask->lanes[lane] != ALL_LANES) {
      fault(warp, lane, UNDEFINED_BEHAVIOUR,
            "the emulator takes only a member mask of all 32 lanes");
    }
  }
}

static void synchronize_warp(Warp *warp, const Instruction *instruction) {
  check_whole_warp(warp, instruction);
  warp->num_syncs++;
}

enum { UP, DOWN, BUTTERFLY, INDEX };

static void shuffle(Warp *warp, const Instruction *instruction) {
  check_whole_warp(warp, instruction);
  const Operand *sources = instruction->operands + instruction->num_operands - 4;
  const Plane *values = planes_of(warp, sources[0]);
  int mode = instruction->opcode->variant;
  Plane result;
  Plane is_in_range;
  FOR_ALL_LANES(lane) {
    int b = read_u32(planes_of(warp, sources[1]), lane) & 31;
    u32 c = read_u32(planes_of(warp, sources[2]), lane);
    int segment_mask = c >> 8 & 31;
    int bound = (lane & segment_mask) | (c & 31 & ~segment_mask);
    int from = mode == UP          ? lane - b
               : mode == DOWN      ? lane + b
               : mode == BUTTERFLY ? lane ^ b
                                   : (lane & segment_mask) | (b & ~segment_mask);
    is_in_range.lanes[lane] = mode == UP ? from >= bound : from <= bound;
    result.lanes[lane] = values->lanes[is_in_range.lanes[lane] ? from : lane];
  }
  write_result(warp, instruction->operands[0], &result, 1);
  if (instruction->num_operands == 6) write_result(warp, instruction->operands[1], &is_in_range, 1);
}

static void add_shuffle(const char *name, int mode) {
  add_opcode(name, (Opcode){"dssss", shuffle, COLLECTIVE, mode});
  add_opcode(name, (Opcode){"d|dssss", shuffle, COLLECTIVE, mode});
}

enum { ALL, ANY, UNIFORM, BALLOT };

static void vote(Warp *warp, const Instruction *instruction) {
  check_whole_warp(warp, instruction);
  u32 ballot = lanes_where(warp, instruction->operands[1]);
  u32 results[] = {[ALL] = ballot == ALL_LANES,
                   [ANY] = ballot != 0,
                   [UNIFORM] = ballot == ALL_LANES || ballot == 0,
                   [BALLOT] = ballot};
  Plane *result = planes_of(warp, instruction->operands[0]);
  FOR_ALL_LANES(lane) result->lanes[lane] = results[instruction->opcode->variant];
}

AT_LOAD(add_warp_opcodes) {
  add_opcode("bra{,.uni}", (Opcode){"l", .flow = BRANCH});
  add_opcode("{ret,exit}", (Opcode){"", .flow = EXIT});
  add_opcode("{bar.sync,barrier.sync,barrier.sync.aligned}", (Opcode){"i", .flow = BARRIER});
  add_opcode("bar.warp.sync", (Opcode){"s", synchronize_warp, COLLECTIVE});
  add_shuffle("shfl.sync.up.b32", UP);
  add_shuffle("shfl.sync.down.b32", DOWN);
  add_shuffle("shfl.sync.bfly.b32", BUTTERFLY);
  add_shuffle("shfl.sync.idx.b32", INDEX);
  add_opcode("vote.sync.all.pred", (Opcode){"dps", vote, COLLECTIVE, ALL});
  add_opcode("vote.sync.any.pred", (Opcode){"dps", vote, COLLECTIVE, ANY});
  add_opcode("vote.sync.uni.pred", (Opcode){"dps", vote, COLLECTIVE, UNIFORM});
  add_opcode("vote.sync.ballot.b32", (Opcode){"dps", vote, COLLECTIVE, BALLOT});
}
