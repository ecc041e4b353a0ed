// cp.async, prefetches, fences, and the overlap of one launch with the next.
#include "access.h"
#include "lanewise.h"
#include "profile.h"

// The optional last operand is how many bytes to read, or a predicate that says to read none.
static u32 source_bytes(Warp *warp, int lane, const Instruction *instruction, u32 size) {
  if (instruction->num_operands == 3) return size;
  Operand operand = instruction->operands[3];
  u32 value = read_u32(planes_of(warp, operand), lane);
  if (operand.is_predicate) return value ? 0 : size;
  if (value > size) {
    fault(warp, lane, UNDEFINED_BEHAVIOUR, "a cp.async of %u bytes has a source of %u", size,
          value);
  }
  return value;
}

// Reads the source now. The bytes reach shared memory at the wait for their group.
static void copy_async(Warp *warp, const Instruction *instruction) {
  u32 size = read_u32(planes_of(warp, instruction->operands[2]), 0);
  u32 smallest = instruction->opcode->element_bytes;
  if ((size != 4 && size != 8 && size != 16) || size < smallest) {
    fault(warp, 0, UNDEFINED_BEHAVIOUR, "this cp.async cannot copy %u bytes", size);
  }
  u64 destinations[WARP_SIZE];
  u64 sources[WARP_SIZE];
  compute_addresses(warp, instruction->operands[0], destinations);
  compute_addresses(warp, instruction->operands[1], sources);
  u32 reading_lanes = 0;
  FOR_LANES_IN(lane, warp->active) {
    CopyQueue *queue = &warp->machine->copies[warp->first_thread + lane];
    PendingCopy copy = {.group = queue->num_groups, .address = destinations[lane], .size = size};
    u32 num_read = source_bytes(warp, lane, instruction, size);
    if (num_read) {
      reading_lanes |= 1u << lane;
      check_alignment(warp, lane, "cp.async from global memory", sources[lane], size);
      memcpy(copy.data, read_global(warp, lane, GLOBAL, sources[lane], num_read), num_read);
    }
    begin_copy(warp, lane, destinations[lane], size);
    APPEND(queue->pending, copy);
  }
  count_global(warp, LOAD, reading_lanes, sources, size);
  count_shared(warp, warp->active, destinations, size);
}

static void commit_copies(Warp *warp, const Instruction *instruction) {
  FOR_LANES_IN(lane, warp->active) warp->machine->copies[warp->first_thread + lane].num_groups++;
}

static void finish_copies(Warp *warp, u32 num_groups_left) {
  FOR_LANES_IN(lane, warp->active) {
    CopyQueue *queue = &warp->machine->copies[warp->first_thread + lane];
    u32 count = 0;
    for (; count < queue->pending.length; count++) {
      const PendingCopy *copy = &queue->pending.items[count];
      if (copy->group + num_groups_left >= queue->num_groups) break;
      finish_copy(warp, lane, copy);
    }
    DROP_FIRST(queue->pending, count);
  }
}

static void wait_for_group(Warp *warp, const Instruction *instruction) {
  finish_copies(warp, read_u32(planes_of(warp, instruction->operands[0]), 0));
}

static void wait_for_all(Warp *warp, const Instruction *instruction) {
  commit_copies(warp, instruction);
  finish_copies(warp, 0);
}

static void prefetch(Warp *warp, const Instruction *instruction) {
  u64 addresses[WARP_SIZE];
  compute_addresses(warp, instruction->operands[0], addresses);
  FOR_LANES_IN(lane, warp->active) check_prefetch(warp, lane, addresses[lane], 1);
}

static void prefetch_bulk(Warp *warp, const Instruction *instruction) {
  u64 addresses[WARP_SIZE];
  compute_addresses(warp, instruction->operands[0], addresses);
  FOR_LANES_IN(lane, warp->active) {
    u32 size = read_u32(planes_of(warp, instruction->operands[1]), lane);
    if ((addresses[lane] | size) % 16) {
      fault(warp, lane, MISALIGNED, "misaligned prefetch of %u bytes at %#lx", size,
            addresses[lane]);
    }
    if (size) check_prefetch(warp, lane, addresses[lane], size);
  }
}

// A policy is a hint to the cache, so its value does not matter here.
static void create_policy(Warp *warp, const Instruction *instruction) {
  write_result(warp, instruction->operands[0], (Plane[2]){0}, 2);
}

// Threads run one at a time here, so their accesses are in order already.
static void fence(Warp *warp, const Instruction *instruction) {}

static void fence_async_proxy(Warp *warp, const Instruction *instruction) {
  Machine *machine = warp->machine;
  machine->num_proxy_fences++;
  FOR_LANES_IN(lane, warp->active) {
    machine->fenced_at[warp->first_thread + lane] = machine->num_proxy_fences;
  }
}

static void wait_for_grid(Warp *warp, const Instruction *instruction) {
  warp->before_grid_wait &= ~warp->active;
  warp->machine->has_waited_for_grid = true;
}

static void launch_dependents(Warp *warp, const Instruction *instruction) {
  if (warp->active & warp->before_grid_wait) warp->machine->has_triggered_early = true;
}

AT_LOAD(add_async_opcodes) {
  Opcode copy = {.handler = copy_async, .target = 80, .space = SHARED, .num_elements = 1};
  for (int has_source_size = 0; has_source_size < 2; has_source_size++) {
    strcpy(copy.operands, has_source_size ? "mmis" : "mmi");
    copy.element_bytes = 4;
    add_opcode("cp.async.ca.shared.global", copy);
    copy.element_bytes = 16;
    add_opcode("cp.async.cg.shared.global", copy);
  }
  add_opcode("cp.async.commit_group", (Opcode){"", commit_copies, .target = 80});
  add_opcode("cp.async.wait_group", (Opcode){"i", wait_for_group, .target = 80});
  add_opcode("cp.async.wait_all", (Opcode){"", wait_for_all, .target = 80});
  add_opcode("prefetch{,.global}.{L1,L2}", (Opcode){"m", prefetch});
  add_opcode("cp.async.bulk.prefetch.L2.global", (Opcode){"ms", prefetch_bulk, .target = 90});
  const char *policies = "createpolicy.fractional.L2::evict_{first,last,normal,unchanged}.b64";
  add_opcode(policies, (Opcode){"D", create_policy, .target = 80});
  add_opcode(policies, (Opcode){"Df", create_policy, .target = 80});
  add_opcode("fence{,.sc,.acq_rel,.acquire,.release}.{cta,gpu,sys}", (Opcode){"", fence});
  add_opcode("membar.{cta,gl,sys}", (Opcode){"", fence});
  add_opcode("fence.proxy.async{,.shared}", (Opcode){"", fence_async_proxy, .target = 90});
  add_opcode("griddepcontrol.wait", (Opcode){"", wait_for_grid, .target = 90});
  add_opcode("griddepcontrol.launch_dependents", (Opcode){"", launch_dependents, .target = 90});
}
