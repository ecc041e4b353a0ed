// A kernel's accesses to shared memory, with the checks of bounds, alignment and races.
//
// Two threads race if both touch a byte between two barriers, and one writes it. Lanes of one warp
// need not run in step, so they race too, unless bar.warp.sync comes between. Atomics do not race
// with each other. A store that changes nothing does not race with what came before it: kernels
// clamp indices, so several threads may store one value to one place.
//
// cp.async and wgmma last until their wait, past any barrier. At the wait they count as an ordinary
// write and an ordinary read.
#include "access.h"

// In place of a thread's index. WARP_0 + w stands for several lanes of warp w.
enum { WARP_0 = MAX_WARPS * WARP_SIZE, SEVERAL_WARPS = 0xFFFE, NOBODY = 0xFFFF };

INLINE User lane_as_user(const Warp *warp, int lane) {
  return (User){warp->first_thread + lane, warp->num_syncs};
}

INLINE User warp_as_user(const Warp *warp) {
  return (User){WARP_0 + warp->first_thread / WARP_SIZE, warp->num_syncs};
}

INLINE u32 warp_of(User user) {
  return user.who < WARP_0 ? user.who / WARP_SIZE : user.who - WARP_0;
}

// Whether nothing orders an earlier user's access before the present one's.
INLINE bool is_unordered(User earlier, User user) {
  if (earlier.who == NOBODY || (earlier.who == user.who && user.who < WARP_0)) return false;
  return warp_of(earlier) != warp_of(user) || earlier.num_syncs == user.num_syncs;
}

INLINE void add_user(User *users, User user) {
  if (is_unordered(*users, user)) {
    user.who = warp_of(*users) == warp_of(user) ? WARP_0 + warp_of(user) : SEVERAL_WARPS;
  }
  *users = user;
}

INLINE SharedUse *since_barrier(const Machine *machine, SharedUse *use) {
  if (use->epoch != machine->epoch) {
    use->epoch = machine->epoch;
    use->writer.who = use->reader.who = use->updater.who = NOBODY;
  }
  return use;
}

#define FOR_USES(use, machine, address, size)                                           \
  for (SharedUse *use = (machine)->shared_uses + ((address) >> (machine)->granule_shift), \
                 *end = use + ((size) >> (machine)->granule_shift);                     \
       use < end && since_barrier(machine, use); use++)

INLINE void check_shared(Warp *warp, int lane, const char *what, u64 address, u32 size) {
  check_alignment(warp, lane, what, address, size);
  u32 limit = warp->machine->shared_bytes;
  if (address >= limit || address + size > limit) {
    fault(warp, lane, BAD_ADDRESS, "%s at %#lx is out of bounds: the block has %u bytes", what,
          address, limit);
  }
}

_Noreturn static void race(Warp *warp, int lane, u64 address, const char *what, const char *after) {
  fault(warp, lane, UNDEFINED_BEHAVIOUR,
        "shared memory race at %#lx: %s after another thread's %s, with no barrier between",
        address, what, after);
}

_Noreturn static void too_early(Warp *warp, int lane, u64 address, const char *what,
                                const char *pending) {
  fault(warp, lane, UNDEFINED_BEHAVIOUR,
        "shared memory race at %#lx: %s before the wait for an earlier %s", address, what, pending);
}

INLINE void check_read(Warp *warp, int lane, u64 address, SharedUse *use, User user) {
  if (use->is_being_copied) too_early(warp, lane, address, "a read", "cp.async");
  if (is_unordered(use->writer, user)) race(warp, lane, address, "a read", "write");
  if (is_unordered(use->updater, user)) race(warp, lane, address, "a read", "atomic");
  add_user(&use->reader, user);
}

INLINE void check_nothing_pending(Warp *warp, int lane, u64 address, const SharedUse *use,
                                  const char *what) {
  if (use->is_being_copied) too_early(warp, lane, address, what, "cp.async");
  if (use->num_wgmma_reads) too_early(warp, lane, address, what, "wgmma");
}

// The kind of earlier access that a write would race with, or NULL.
INLINE const char *rival_of_write(const SharedUse *use, User user) {
  if (is_unordered(use->writer, user)) return "write";
  if (is_unordered(use->reader, user)) return "read";
  return is_unordered(use->updater, user) ? "atomic" : NULL;
}

INLINE void note_write(const Machine *machine, SharedUse *use, User user) {
  use->last_writer = user.who;
  use->written_at = machine->num_proxy_fences;
}

void reset_shared(Machine *machine) {
  memset(machine->shared, 0xFF, machine->shared_bytes);  // NaN in every float type.
  size_t num_uses = machine->shared_bytes >> machine->granule_shift;
  memset(machine->shared_uses, 0, num_uses * sizeof(SharedUse));
}

const char *read_shared(Warp *warp, int lane, u64 address, u32 size) {
  check_shared(warp, lane, "shared load", address, size);
  FOR_USES(use, warp->machine, address, size) {
    check_read(warp, lane, address, use, lane_as_user(warp, lane));
  }
  return warp->machine->shared + address;
}

const char *read_matrix_row(Warp *warp, int lane, u64 address) {
  check_shared(warp, lane, "ldmatrix", address, MATRIX_ROW_BYTES);
  FOR_USES(use, warp->machine, address, MATRIX_ROW_BYTES) {
    check_read(warp, lane, address, use, warp_as_user(warp));
  }
  return warp->machine->shared + address;
}

void write_shared(Warp *warp, int lane, u64 address, u32 size, const char *data) {
  Machine *machine = warp->machine;
  check_shared(warp, lane, "shared store", address, size);
  User user = lane_as_user(warp, lane);
  FOR_USES(use, machine, address, size) {
    check_nothing_pending(warp, lane, address, use, "a write");
    const char *rival = rival_of_write(use, user);
    if (rival && memcmp(machine->shared + address, data, size)) {
      race(warp, lane, address, "a write", rival);
    }
    add_user(&use->writer, user);
    note_write(machine, use, user);
  }
  memcpy(machine->shared + address, data, size);
}

char *update_shared(Warp *warp, int lane, u64 address, u32 size) {
  check_shared(warp, lane, "shared atomic", address, size);
  User user = lane_as_user(warp, lane);
  FOR_USES(use, warp->machine, address, size) {
    check_nothing_pending(warp, lane, address, use, "an atomic");
    if (is_unordered(use->writer, user)) race(warp, lane, address, "an atomic", "write");
    if (is_unordered(use->reader, user)) race(warp, lane, address, "an atomic", "read");
    add_user(&use->updater, user);
    note_write(warp->machine, use, user);
  }
  return warp->machine->shared + address;
}

void begin_copy(Warp *warp, int lane, u64 address, u32 size) {
  check_shared(warp, lane, "cp.async to shared memory", address, size);
  FOR_USES(use, warp->machine, address, size) {
    check_nothing_pending(warp, lane, address, use, "a cp.async");
    const char *rival = rival_of_write(use, lane_as_user(warp, lane));
    if (rival) race(warp, lane, address, "a cp.async", rival);
    use->is_being_copied = true;
  }
}

void finish_copy(Warp *warp, int lane, const PendingCopy *copy) {
  FOR_USES(use, warp->machine, copy->address, copy->size) {
    use->is_being_copied = false;
    use->writer = lane_as_user(warp, lane);
    note_write(warp->machine, use, use->writer);
  }
  memcpy(warp->machine->shared + copy->address, copy->data, copy->size);
}

// wgmma reads through the async proxy. It sees a write only after a proxy fence, by the writer or
// by the reader.
const char *begin_wgmma_read(Warp *warp, u32 address) {
  Machine *machine = warp->machine;
  check_shared(warp, 0, "wgmma's read", address, MATRIX_ROW_BYTES);
  FOR_USES(use, machine, address, MATRIX_ROW_BYTES) {
    check_read(warp, 0, address, use, warp_as_user(warp));
    if (use->written_at && machine->fenced_at[use->last_writer] <= use->written_at &&
        machine->fenced_at[warp->first_thread] <= use->written_at) {
      fault(warp, 0, UNDEFINED_BEHAVIOUR,
            "wgmma reads shared memory at %#x with no fence.proxy.async since it was written",
            address);
    }
    use->num_wgmma_reads++;
  }
  return machine->shared + address;
}

void finish_wgmma_read(Warp *warp, u32 address) {
  FOR_USES(use, warp->machine, address, MATRIX_ROW_BYTES) {
    use->num_wgmma_reads--;
    add_user(&use->reader, warp_as_user(warp));
  }
}
