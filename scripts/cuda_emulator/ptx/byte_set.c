#include "byte_set.h"

#include <stdlib.h>

// The slot that holds a page, or the empty one where it would go.
static SetPage **find_slot(const ByteSet *set, u64 number) {
  for (u64 index = number * 0x9E3779B97F4A7C15 >> 32;; index++) {
    SetPage **slot = &set->slots[index & (set->num_slots - 1)];
    if (!*slot || (*slot)->number == number) return slot;
  }
}

static void grow(ByteSet *set) {
  ByteSet old = *set;
  set->num_slots = old.num_slots ? 2 * old.num_slots : 64;
  set->slots = calloc(set->num_slots, sizeof *set->slots);
  for (u32 i = 0; i < old.num_slots; i++) {
    if (old.slots[i]) *find_slot(set, old.slots[i]->number) = old.slots[i];
  }
  free(old.slots);
}

static SetPage *add_page(ByteSet *set, u64 number) {
  if (set->last && set->last->number == number) return set->last;
  if (2 * set->num_pages >= set->num_slots) grow(set);
  SetPage **slot = find_slot(set, number);
  if (!*slot) {
    *slot = calloc(1, sizeof(SetPage));
    (*slot)->number = number;
    set->num_pages++;
  }
  return set->last = *slot;
}

static u32 sector_in_page(u64 address) { return address % SET_PAGE_BYTES / SECTOR_BYTES; }
static u32 bits_in_sector(u64 address, u32 size) {
  return ((1ull << size) - 1) << address % SECTOR_BYTES;
}

void add_bytes(ByteSet *set, u64 address, u32 size) {
  SetPage *page = add_page(set, address / SET_PAGE_BYTES);
  page->sectors[sector_in_page(address)] |= bits_in_sector(address, size);
}

bool has_any_byte(const ByteSet *set, u64 address, u32 size) {
  if (!set->num_pages) return false;
  const SetPage *page = *find_slot(set, address / SET_PAGE_BYTES);
  return page && page->sectors[sector_in_page(address)] & bits_in_sector(address, size);
}

void add_all_bytes(ByteSet *set, const ByteSet *other) {
  for (u32 i = 0; i < other->num_slots; i++) {
    const SetPage *from = other->slots[i];
    if (!from) continue;
    SetPage *to = add_page(set, from->number);
    for (int j = 0; j < SET_PAGE_BYTES / SECTOR_BYTES; j++) to->sectors[j] |= from->sectors[j];
  }
}

u64 count_sectors(const ByteSet *set) {
  u64 count = 0;
  for (u32 i = 0; i < set->num_slots; i++) {
    if (!set->slots[i]) continue;
    for (int j = 0; j < SET_PAGE_BYTES / SECTOR_BYTES; j++) count += set->slots[i]->sectors[j] != 0;
  }
  return count;
}

void clear_bytes(ByteSet *set) {
  for (u32 i = 0; i < set->num_slots; i++) free(set->slots[i]);
  free(set->slots);
  *set = (ByteSet){0};
}
