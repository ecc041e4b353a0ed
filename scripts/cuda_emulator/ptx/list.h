// A growing array of any type. One that is all zeros is empty.
#pragma once

#include <stdlib.h>

#define LIST(Type) \
  struct {         \
    Type *items;   \
    u32 length;    \
    u32 capacity;  \
  }

#define APPEND(list, ...)                                                           \
  do {                                                                              \
    if ((list).length == (list).capacity) {                                         \
      (list).capacity = 2 * (list).capacity + 16;                                   \
      (list).items = realloc((list).items, (list).capacity * sizeof *(list).items); \
    }                                                                               \
    (list).items[(list).length++] = __VA_ARGS__;                                    \
  } while (0)

// Drops the first `count` items.
#define DROP_FIRST(list, count)                                                        \
  do {                                                                                 \
    (list).length -= (count);                                                          \
    memmove((list).items, (list).items + (count), (list).length * sizeof *(list).items); \
  } while (0)
