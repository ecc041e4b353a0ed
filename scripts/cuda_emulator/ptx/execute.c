// Runs a launch: one block after another, and in a block, each warp in turn up to the next barrier.
//
// Each lane has its own next instruction. The lanes that are earliest in the code run together, so
// lanes that took different branches join again. At a barrier or a collective instruction, lanes
// park until the rest arrive. If nothing can run and not all have arrived, the kernel diverged.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "access.h"
#include "profile.h"

Machine *create_machine(void) { return calloc(1, sizeof(Machine)); }

void destroy_machine(Machine *machine) {
  for (int i = 0; i < MAX_BLOCK_THREADS; i++) free(machine->copies[i].pending.items);
  for (int i = 0; i < MAX_WARPS; i++) free(machine->wgmmas[i].pending.items);
  clear_bytes(&machine->writes);
  clear_bytes(&machine->earlier_writes);
  for (int i = 0; i < NUM_REMEMBERED_LAUNCHES; i++) clear_bytes(&machine->past_writes[i]);
  free(machine->registers);
  free(machine);
}

void fault(Warp *warp, int lane, Fault kind, const char *format, ...) {
  Machine *machine = warp->machine;
  char what[MESSAGE_BYTES / 2];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(what, sizeof what, format, arguments);
  va_end(arguments);
  const u32 *block = machine->block_index;
  snprintf(machine->outcome->message, MESSAGE_BYTES,
           "%s (kernel %.80s, PTX line %d, block %u,%u,%u, thread %u)", what,
           machine->launch->kernel->name, warp->current->line, block[0], block[1], block[2],
           warp->first_thread + lane);
  machine->outcome->fault = kind;
  longjmp(machine->on_fault, 1);
}

void write_active_lanes(u32 active, Plane *restrict destination, const Plane *restrict result) {
  FOR_ALL_LANES(lane) {
    u32 mask = -(active >> lane & 1);
    destination->lanes[lane] = (result->lanes[lane] & mask) | (destination->lanes[lane] & ~mask);
  }
}

u32 lanes_where(const Warp *warp, Operand predicate) {
  const Plane *values = planes_of(warp, predicate);
  u32 mask = 0;
  FOR_ALL_LANES(lane) mask |= (u32)(values->lanes[lane] != 0) << lane;
  return predicate.is_negated ? ~mask : mask;
}

static void send_lanes(Warp *warp, u32 lanes, u32 index) {
  FOR_ALL_LANES(lane) warp->next[lane] = lanes >> lane & 1 ? index : warp->next[lane];
}

static u32 lanes_at(const Warp *warp, u32 index) {
  u32 mask = 0;
  FOR_ALL_LANES(lane) mask |= (u32)(warp->next[lane] == index) << lane;
  return mask & warp->live;
}

// With no lanes, this is past the end of any kernel.
static u32 earliest(const Warp *warp, u32 lanes) {
  u32 index = UINT32_MAX;
  FOR_ALL_LANES(lane) {
    u32 own = warp->next[lane] | ((lanes >> lane & 1) - 1);
    index = own < index ? own : index;
  }
  return index;
}

// Runs a group of lanes until they split, park or exit, or reach the lanes that wait at `stop`.
static void run_group(Warp *warp, u32 group, u32 index, u32 stop) {
  const Instruction *code = warp->machine->launch->kernel->code;
  while (index < stop) {
    const Instruction *instruction = &code[index];
    Flow flow = instruction->opcode->flow;
    u32 active = group;
    if (instruction->is_guarded) active &= lanes_where(warp, instruction->guard);
    warp->current = instruction;
    warp->active = active;
    if (!active) {
      index++;
    } else if (flow == PLAIN || (flow == COLLECTIVE && active == ALL_LANES)) {
      instruction->opcode->handler(warp, instruction);
      index++;
    } else if (flow == BRANCH && active == group) {
      index = instruction->operands[0].offset;
    } else {
      send_lanes(warp, group & ~active, index + 1);
      send_lanes(warp, active, flow == BRANCH ? (u32)instruction->operands[0].offset : index);
      if (flow == EXIT) warp->live &= ~active;
      if (flow == BARRIER || flow == COLLECTIVE) warp->parked |= active;
      return;
    }
  }
  send_lanes(warp, group, index);
}

// Unparks a warp whose lanes have all reached one collective instruction. Returns whether it did.
static bool resume_collective(Warp *warp) {
  const Instruction *code = warp->machine->launch->kernel->code;
  FOR_LANES_IN(lane, warp->parked) {
    u32 index = warp->next[lane];
    if (code[index].opcode->flow != COLLECTIVE) continue;
    u32 arrived = lanes_at(warp, index);
    if (arrived != ALL_LANES) {
      warp->current = &code[index];
      fault(warp, lane, UNDEFINED_BEHAVIOUR,
            "divergent warp: only %d of 32 lanes reach an instruction that needs them all",
            __builtin_popcount(arrived));
    }
    warp->parked = 0;
    return true;
  }
  return false;
}

// Returns when every lane has exited or waits at a barrier.
static void run_warp(Warp *warp) {
  do {
    for (u32 runnable; (runnable = warp->live & ~warp->parked);) {
      u32 index = earliest(warp, runnable);
      u32 group = lanes_at(warp, index) & runnable;
      run_group(warp, group, index, earliest(warp, runnable & ~group));
    }
  } while (resume_collective(warp));
}

// Sends the block past the barrier that it waits at. Returns false if all its threads have exited.
static bool pass_barrier(Machine *machine, int num_warps, u32 num_threads) {
  Warp *first = machine->warps;
  while (first < machine->warps + num_warps && !first->parked) first++;
  if (first == machine->warps + num_warps) return false;
  int lane = __builtin_ctz(first->parked);
  u32 index = first->next[lane];
  u32 num_arrived = 0;
  for (Warp *warp = first; warp < machine->warps + num_warps; warp++) {
    num_arrived += __builtin_popcount(lanes_at(warp, index));
    send_lanes(warp, ALL_LANES, index + 1);
    warp->parked = 0;
  }
  if (num_arrived != num_threads) {
    first->current = &machine->launch->kernel->code[index];
    fault(first, lane, UNDEFINED_BEHAVIOUR, "divergent barrier: only %u of %u threads reach it",
          num_arrived, num_threads);
  }
  return true;
}

static void fill_plane(Plane *plane, u32 value) { FOR_ALL_LANES(lane) plane->lanes[lane] = value; }

// Drops whatever the last block left unfinished.
static void reset_async(Machine *machine, int num_warps, u32 num_threads) {
  for (u32 i = 0; i < num_threads; i++) machine->copies[i].pending.length = 0;
  for (int i = 0; i < num_warps; i++) machine->wgmmas[i].pending.length = 0;
  memset(machine->fenced_at, 0, num_threads * sizeof *machine->fenced_at);
  machine->num_proxy_fences = 1;
}

static void run_block(Machine *machine, int num_warps, u32 num_threads) {
  const Kernel *kernel = machine->launch->kernel;
  reset_shared(machine);
  reset_async(machine, num_warps, num_threads);
  for (Warp *warp = machine->warps; warp < machine->warps + num_warps; warp++) {
    u32 num_left = num_threads - warp->first_thread;
    warp->live = num_left < WARP_SIZE ? (1u << num_left) - 1 : ALL_LANES;
    warp->parked = 0;
    warp->before_grid_wait = kernel->has_grid_wait ? ALL_LANES : 0;
    warp->has_wgmma_fence = false;
    send_lanes(warp, ALL_LANES, 0);
    for (int axis = 0; axis < 3; axis++) {
      fill_plane(&warp->banks[REGISTERS][PLANE_CTAID + axis], machine->block_index[axis]);
    }
  }
  do {
    machine->epoch++;
    for (int i = 0; i < num_warps; i++) run_warp(&machine->warps[i]);
  } while (pass_barrier(machine, num_warps, num_threads));
}

static void run_or_probe_block(Machine *machine, int num_warps, u32 num_threads) {
  if (!setjmp(machine->on_probed)) run_block(machine, num_warps, num_threads);
}

static void set_up_warps(Machine *machine, int num_warps) {
  const Launch *launch = machine->launch;
  size_t num_planes = (size_t)num_warps * launch->kernel->num_planes;
  if (num_planes > machine->num_planes) {
    free(machine->registers);
    machine->registers = aligned_alloc(sizeof(Plane), num_planes * sizeof(Plane));
    machine->num_planes = num_planes;
  }
  for (int i = 0; i < num_warps; i++) {
    Plane *registers = machine->registers + (size_t)i * launch->kernel->num_planes;
    machine->warps[i] = (Warp){.machine = machine,
                               .banks = {registers, launch->kernel->constants},
                               .first_thread = i * WARP_SIZE};
    FOR_ALL_LANES(lane) registers[PLANE_LANEID].lanes[lane] = lane;
    u32 stride = 1;
    for (int axis = 0; axis < 3; axis++) {
      Plane *tid = &registers[PLANE_TID + axis];
      FOR_ALL_LANES(lane) tid->lanes[lane] = (i * WARP_SIZE + lane) / stride % launch->block[axis];
      fill_plane(&registers[PLANE_NTID + axis], launch->block[axis]);
      fill_plane(&registers[PLANE_NCTAID + axis], launch->grid[axis]);
      stride *= launch->block[axis];
    }
  }
}

static void run_grid(Machine *machine) {
  const Launch *launch = machine->launch;
  u32 num_threads = launch->block[0] * launch->block[1] * launch->block[2];
  int num_warps = (num_threads + WARP_SIZE - 1) / WARP_SIZE;
  set_up_warps(machine, num_warps);
  u64 num_blocks = (u64)launch->grid[0] * launch->grid[1] * launch->grid[2];
  for (u64 number = 0; number < num_blocks; number++) {
    if (!begin_block(machine)) return;
    machine->block_index[0] = number % launch->grid[0];
    machine->block_index[1] = number / launch->grid[0] % launch->grid[1];
    machine->block_index[2] = number / launch->grid[0] / launch->grid[1];
    run_or_probe_block(machine, num_warps, num_threads);
  }
  if (launch->kernel->has_grid_wait && !machine->has_waited_for_grid) {
    fault(machine->warps, 0, UNDEFINED_BEHAVIOUR,
          "every thread exits before griddepcontrol.wait, so three launches could overlap");
  }
}

void run_launch(Machine *machine, Launch *launch, Outcome *outcome) {
  outcome->fault = NO_FAULT;
  outcome->num_regions = 0;
  machine->launch = launch;
  machine->outcome = outcome;
  begin_writes(machine);
  machine->has_waited_for_grid = false;
  machine->granule_shift = __builtin_ctz(launch->kernel->shared_granule);
  machine->shared_bytes = launch->kernel->static_shared_bytes + launch->dynamic_shared_bytes;
  machine->last_region = NULL;
  if (launch->is_profiled) begin_profile(machine);
  if (!setjmp(machine->on_fault)) run_grid(machine);
  outcome->profile = launch->is_profiled ? end_profile(machine) : NULL;
}
