// Counts what a launch asks of the card. Each hook does nothing unless the launch is profiled.
#pragma once

#include "machine.h"

typedef enum { LOAD, STORE } Direction;

void begin_profile(Machine *machine);
// Returns the counts as the members of a JSON object, for the caller to free.
char *end_profile(Machine *machine);

// Returns false if the launch has had its sample, and stops here.
bool begin_block(Machine *machine);

// One warp's access, by the given lanes.
void count_global(Warp *warp, Direction direction, u32 lanes, const u64 addresses[WARP_SIZE],
                  u32 size);
void count_shared(Warp *warp, u32 lanes, const u64 addresses[WARP_SIZE], u32 size);
// A matrix instruction, as so many 16 by 8 by 16 products.
void count_matrix(Warp *warp, u32 num_products);
