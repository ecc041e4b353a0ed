// How each of NVIDIA's driver calls begins.
#pragma once

#include "driver.h"

extern bool is_initialised;

#define NEEDS_INIT \
  ENTER;           \
  if (!is_initialised) return violation(-1, NOT_INITIALIZED, "cuInit has not been called")

// Declares `card`, which is the calling thread's.
#define NEEDS_CONTEXT \
  NEEDS_INIT;         \
  Card *card;         \
  TRY(usable_card(&card))

// Declares `card`, which is the one that an ordinal names.
#define NEEDS_CARD(ordinal) \
  NEEDS_INIT;               \
  Card *card;               \
  TRY(find_card(ordinal, &card))
