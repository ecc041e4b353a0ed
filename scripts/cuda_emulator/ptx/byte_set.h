// A set of addresses of global memory: a hash table of pages, with a bit for each byte.
// A range that is added or looked up lies inside one aligned sector of 32 bytes.
#pragma once

#include "ptx.h"

enum { SECTOR_BYTES = 32, SET_PAGE_BYTES = 4096 };

typedef struct {
  u64 number;  // The address divided by SET_PAGE_BYTES.
  u32 sectors[SET_PAGE_BYTES / SECTOR_BYTES];
} SetPage;

// One that is all zeros is empty.
typedef struct {
  SetPage **slots;
  u32 num_slots;  // A power of two.
  u32 num_pages;
  SetPage *last;  // The page that was added to most recently.
} ByteSet;

void add_bytes(ByteSet *set, u64 address, u32 size);
bool has_any_byte(const ByteSet *set, u64 address, u32 size);
void add_all_bytes(ByteSet *set, const ByteSet *other);
u64 count_sectors(const ByteSet *set);  // Those with any byte in the set.
void clear_bytes(ByteSet *set);
