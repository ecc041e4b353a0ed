// A kernel's accesses to global memory, with the checks of bounds, alignment and stale data.
#include "access.h"

void begin_writes(Machine *machine) {
  // A launch that triggers the next before its own wait passes on whatever it overlaps.
  if (machine->has_triggered_early) add_all_bytes(&machine->writes, &machine->earlier_writes);
  machine->has_triggered_early = false;
  ByteSet *past = machine->past_writes;
  clear_bytes(&past[NUM_REMEMBERED_LAUNCHES - 1]);
  memmove(past + 1, past, (NUM_REMEMBERED_LAUNCHES - 1) * sizeof *past);
  past[0] = machine->writes;
  machine->writes = (ByteSet){0};
  clear_bytes(&machine->earlier_writes);
  for (int i = 0; i < NUM_REMEMBERED_LAUNCHES; i++) {
    if (machine->launch->overlapped >> i & 1) add_all_bytes(&machine->earlier_writes, &past[i]);
  }
}

static const char *find_memory(Launch *launch, u64 address, Region *region) {
  for (Variable *variable = launch->kernel->variables; variable; variable = variable->next) {
    if (address - variable->address >= variable->size) continue;
    *region = (Region){.start = variable->address, .size = variable->size, .host = variable->bytes};
    return NULL;
  }
  return launch->find_region(launch, address, region);
}

static Region *look_up_region(Warp *warp, int lane, const char *what, u64 address) {
  Outcome *outcome = warp->machine->outcome;
  for (int i = 0; i < outcome->num_regions; i++) {
    Region *region = &outcome->regions[i];
    if (address - region->start < region->size) return region;
  }
  if (outcome->num_regions == MAX_REGIONS) {
    fault(warp, lane, BAD_ADDRESS, "a launch may touch only %d allocations", MAX_REGIONS);
  }
  Launch *launch = warp->machine->launch;
  const char *why = find_memory(launch, address, &outcome->regions[outcome->num_regions]);
  if (why) fault(warp, lane, BAD_ADDRESS, "%s at %#lx %s", what, address, why);
  return &outcome->regions[outcome->num_regions++];
}

INLINE Region *check_bounds(Warp *warp, int lane, const char *what, u64 address, u32 size) {
  Region *region = warp->machine->last_region;
  if (!region || address - region->start >= region->size) {
    region = look_up_region(warp, lane, what, address);
    warp->machine->last_region = region;
  }
  if (address - region->start + size > region->size) {
    fault(warp, lane, BAD_ADDRESS, "%s at %#lx is out of bounds: it ends past its allocation", what,
          address);
  }
  return region;
}

void check_prefetch(Warp *warp, int lane, u64 address, u32 size) {
  check_bounds(warp, lane, "prefetch", address, size);
}

// A kernel that has griddepcontrol.wait may start while the launch before it still runs. So
// ld.global.nc may not read that launch's results even after the wait: it promises that they do not
// change in the kernel's lifetime, and ptxas is free to move it above the wait.
static void check_overlapped_load(Warp *warp, int lane, Space space, u64 address, u32 size) {
  if (!has_any_byte(&warp->machine->earlier_writes, address, size)) return;
  fault(warp, lane, UNDEFINED_BEHAVIOUR, "%s at %#lx reads what an overlapped launch wrote, %s",
        space == GLOBAL_NON_COHERENT ? "ld.global.nc" : "a load", address,
        warp->before_grid_wait >> lane & 1 ? "before griddepcontrol.wait"
                                           : "and may be moved above griddepcontrol.wait");
}

const char *read_global(Warp *warp, int lane, Space space, u64 address, u32 size) {
  Machine *machine = warp->machine;
  Region *region = check_bounds(warp, lane, "global load", address, size);
  bool is_non_coherent = space == GLOBAL_NON_COHERENT;
  if (is_non_coherent && region->was_written && has_any_byte(&machine->writes, address, size)) {
    fault(warp, lane, UNDEFINED_BEHAVIOUR, "ld.global.nc at %#lx reads what this launch wrote",
          address);
  }
  if (machine->launch->kernel->has_grid_wait &&
      (is_non_coherent || warp->before_grid_wait >> lane & 1)) {
    check_overlapped_load(warp, lane, space, address, size);
  }
  return region->host + (address - region->start);
}

char *write_global(Warp *warp, int lane, const char *what, u64 address, u32 size) {
  check_alignment(warp, lane, what, address, size);
  Region *region = check_bounds(warp, lane, what, address, size);
  if (region->is_read_only) {
    fault(warp, lane, BAD_ADDRESS, "%s at %#lx is to read-only memory", what, address);
  }
  if (warp->before_grid_wait >> lane & 1) {
    fault(warp, lane, UNDEFINED_BEHAVIOUR, "%s at %#lx comes before griddepcontrol.wait", what,
          address);
  }
  region->was_written = true;
  add_bytes(&warp->machine->writes, address, size);
  return region->host + (address - region->start);
}
