// Allocations, and which card may touch each.
//
// A card's memory has addresses that the host cannot dereference. None is used twice, and there is
// a gap after each allocation, so a stale or overrunning pointer does not land in another one.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver.h"

#define FIRST_CARD_ADDRESS (1ull << 55 | 1ull << 62)
#define GAP_BYTES (1ull << 32)
enum { ALIGNMENT = 256, MIN_MAPPED_BYTES = 64 << 10, MAX_POISONED_BYTES = 64 << 20 };

static const char *const KIND_NAMES[] = {[DEVICE] = "device",
                                         [POOLED] = "pool",
                                         [MANAGED] = "managed",
                                         [PINNED] = "pinned",
                                         [REGISTERED] = "registered"};

static Allocation **allocations;  // In order of address.
static size_t num_allocations;
static u64 next_card_address = FIRST_CARD_ADDRESS;

// How many allocations start at or before an address.
static size_t count_up_to(u64 address) {
  size_t low = 0;
  size_t high = num_allocations;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (allocations[middle]->start <= address) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

static Allocation *find_overlap(u64 start, u64 size) {
  size_t count = count_up_to(start + size - 1);
  Allocation *last = count ? allocations[count - 1] : NULL;
  return last && last->start + last->size > start ? last : NULL;
}

Allocation *find_allocation(u64 address) { return find_overlap(address, 1); }

bool is_card_address(u64 address) { return address >= FIRST_CARD_ADDRESS; }

bool is_on_host(const Allocation *allocation) {
  return allocation->kind == PINNED || allocation->kind == REGISTERED;
}

bool kernels_can_reach(const Card *card, const Allocation *allocation) {
  if (allocation->kind == POOLED) return allocation->pool->accessors >> card->index & 1;
  if (allocation->kind != DEVICE) return true;
  return allocation->card == card || card->peers >> allocation->card->index & 1;
}

static void account(const Allocation *allocation, const char *event, u64 change) {
  Card *card = allocation->card;
  Pool *pool = allocation->pool;
  if (!is_on_host(allocation)) card->bytes_in_use += change;
  if (pool) {
    pool->bytes_in_use += change;
    if (pool->bytes_in_use > pool->peak_bytes) pool->peak_bytes = pool->bytes_in_use;
  }
  log_event(card->index, event, ",\"bytes\":%lu,\"kind\":\"%s\",\"in_use\":%lu", allocation->size,
            KIND_NAMES[allocation->kind], card->bytes_in_use);
}

static void insert(Allocation described) {
  Allocation *allocation = malloc(sizeof *allocation);
  *allocation = described;
  allocation->num_references = 1;
  size_t index = count_up_to(allocation->start);
  allocations = realloc(allocations, (num_allocations + 1) * sizeof *allocations);
  memmove(allocations + index + 1, allocations + index,
          (num_allocations - index) * sizeof *allocations);
  allocations[index] = allocation;
  num_allocations++;
  account(allocation, "allocate", allocation->size);
}

// When kernels run in full, fresh memory is all ones, which is NaN in every float type. Otherwise
// it is zeros. A large allocation is poisoned only at its start, so the rest costs nothing until
// used.
static char *allocate_host_memory(u64 size) {
  bool is_poisoned = settings.runs_kernels && !settings.sampling.num_whole;
  void *host;
  if (size < MIN_MAPPED_BYTES) {
    if (posix_memalign(&host, ALIGNMENT, size)) return NULL;
    return memset(host, is_poisoned ? 0xFF : 0, size);
  }
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  host = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (host == MAP_FAILED) return NULL;
  if (is_poisoned) {
    memset(host, 0xFF, size < MAX_POISONED_BYTES ? size : MAX_POISONED_BYTES);
  }
  return host;
}

Status allocate(Card *card, MemoryKind kind, Pool *pool, u64 size, u64 *address) {
  if (size == 0) return INVALID_VALUE;
  if (kind != PINNED) {
    if (is_injected(FAILED_ALLOCATION)) {
      log_event(card->index, "injected", ",\"kind\":\"allocation\"");
      return OUT_OF_MEMORY;
    }
    if (size > settings.card_bytes - card->bytes_in_use) return OUT_OF_MEMORY;
  }
  char *host = allocate_host_memory(size);
  if (!host) return OUT_OF_MEMORY;
  *address = (u64)host;
  if (kind == DEVICE || kind == POOLED) {
    *address = next_card_address;
    next_card_address += (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT + GAP_BYTES;
  }
  insert((Allocation){
      .start = *address, .size = size, .host = host, .kind = kind, .card = card, .pool = pool});
  return SUCCESS;
}

// Whether the process has mapped all of a range with a permission, which is 'r' or 'w'.
static bool is_mapped(u64 start, u64 size, char permission) {
  FILE *maps = fopen("/proc/self/maps", "re");
  if (!maps) return false;
  u64 checked = start;
  u64 low;
  u64 high;
  char permissions[5];
  while (fscanf(maps, "%lx-%lx %4s%*[^\n]", &low, &high, permissions) == 3) {
    if (low <= checked && checked < high && strchr(permissions, permission)) checked = high;
  }
  fclose(maps);
  return checked >= start + size;
}

// A failure is no violation, since a program may try this and then fall back on a copy.
Status register_memory(Card *card, void *host, u64 size, bool is_read_only) {
  if (size == 0 || !is_mapped((u64)host, size, is_read_only ? 'r' : 'w')) return INVALID_VALUE;
  if (find_overlap((u64)host, size)) return HOST_MEMORY_ALREADY_REGISTERED;
  insert((Allocation){.start = (u64)host,
                      .size = size,
                      .host = host,
                      .kind = REGISTERED,
                      .card = card,
                      .is_read_only = is_read_only});
  return SUCCESS;
}

// IREE calls this after a registration has failed, too.
Status unregister_memory(u64 address) {
  if (!find_allocation(address)) return HOST_MEMORY_NOT_REGISTERED;
  return free_memory(address, 1 << REGISTERED);
}

// Under unified addressing, a card sees pinned memory at the host's address.
Status device_pointer_of(u64 host, u64 *address) {
  const Allocation *allocation = find_allocation(host);
  if (!allocation || !is_on_host(allocation)) return INVALID_VALUE;
  *address = host;
  return SUCCESS;
}

Status create_pool(int card_index, Pool **pool) {
  Card *card;
  TRY(find_card(card_index, &card));
  TRY(card->error);
  *pool = create_handle(POOL, card, sizeof(Pool));
  (*pool)->accessors = 1 << card_index;
  return SUCCESS;
}

enum { RELEASE_THRESHOLD = 4, USED_MEM_CURRENT = 7, USED_MEM_HIGH = 8 };

static Status unknown_attribute(const Pool *pool, int attribute) {
  return violation(pool->handle.card->index, INVALID_VALUE, "unknown pool attribute %d", attribute);
}

Status set_pool_attribute(Pool *pool, int attribute, const u64 *value) {
  TRY(check_handle(pool, POOL));
  if (attribute != RELEASE_THRESHOLD) return unknown_attribute(pool, attribute);
  pool->release_threshold = *value;
  return SUCCESS;
}

Status get_pool_attribute(Pool *pool, int attribute, u64 *value) {
  TRY(check_handle(pool, POOL));
  switch (attribute) {
    case RELEASE_THRESHOLD: *value = pool->release_threshold; return SUCCESS;
    case USED_MEM_CURRENT: *value = pool->bytes_in_use; return SUCCESS;
    case USED_MEM_HIGH: *value = pool->peak_bytes; return SUCCESS;
    default: return unknown_attribute(pool, attribute);
  }
}

Allocation *add_reference(Allocation *allocation) {
  allocation->num_references++;
  return allocation;
}

void drop_reference(Allocation *allocation) {
  if (--allocation->num_references) return;
  if (allocation->kind != REGISTERED) {
    if (allocation->size < MIN_MAPPED_BYTES) {
      free(allocation->host);
    } else {
      munmap(allocation->host, allocation->size);
    }
  }
  free(allocation);
}

Status begin_free(u64 address, u32 kinds, Allocation **found) {
  Allocation *allocation = find_allocation(address);
  if (!allocation || allocation->start != address || allocation->is_freed) {
    return violation(-1, INVALID_VALUE, "%#lx was never allocated, or is freed twice", address);
  }
  Card *card = allocation->card;
  TRY(card->error);
  if (!(kinds >> allocation->kind & 1)) {
    return violation(card->index, INVALID_VALUE, "this call cannot free %s memory",
                     KIND_NAMES[allocation->kind]);
  }
  allocation->is_freed = true;
  account(allocation, "free", -allocation->size);
  *found = allocation;
  return SUCCESS;
}

void finish_free(Allocation *allocation) {
  size_t index = count_up_to(allocation->start) - 1;
  num_allocations--;
  memmove(allocations + index, allocations + index + 1,
          (num_allocations - index) * sizeof *allocations);
  allocation->is_gone = true;
  drop_reference(allocation);
}

// The real call may wait for the card, but does not promise to. So this one does not.
Status free_memory(u64 address, u32 kinds) {
  Allocation *allocation = NULL;
  TRY(begin_free(address, kinds, &allocation));
  finish_free(allocation);
  return SUCCESS;
}

void report_leaked_memory(const Card *card) {
  for (MemoryKind kind = DEVICE; kind <= REGISTERED; kind++) {
    int count = 0;
    u64 bytes = 0;
    for (size_t i = 0; i < num_allocations; i++) {
      const Allocation *allocation = allocations[i];
      if (allocation->card == card && allocation->kind == kind && !allocation->is_freed) {
        count++;
        bytes += allocation->size;
      }
    }
    if (count) {
      violation(card->index, SUCCESS, "leaked %lu bytes of %s memory in %d allocation%s on card %d",
                bytes, KIND_NAMES[kind], count, count > 1 ? "s" : "", card->index);
    }
  }
}
