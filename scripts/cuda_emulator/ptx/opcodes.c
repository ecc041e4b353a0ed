// The table of opcodes. The files named ops_*.c fill it as the library loads.
#include <stdio.h>
#include <stdlib.h>

#include "machine.h"

typedef struct Row {
  struct Row *next;
  Opcode opcode;
} Row;

enum { NUM_BUCKETS = 4096 };
static Row *buckets[NUM_BUCKETS];

static Row **bucket_of(const char *name) {
  u32 hash = 0;
  for (; *name; name++) hash = hash * 31 + *name;
  return &buckets[hash % NUM_BUCKETS];
}

void add_opcode(const char *pattern, Opcode opcode) {
  const char *open = strchr(pattern, '{');
  if (!open) {
    Row **bucket = bucket_of(pattern);
    Row *row = malloc(sizeof *row);
    *row = (Row){.next = *bucket, .opcode = opcode};
    row->opcode.name = strdup(pattern);
    *bucket = row;
    return;
  }
  const char *close = strchr(open, '}');
  for (const char *choice = open + 1; choice <= close;) {
    int length = strcspn(choice, ",}");
    char expanded[256];
    snprintf(expanded, sizeof expanded, "%.*s%.*s%s", (int)(open - pattern), pattern, length,
             choice, close + 1);
    add_opcode(expanded, opcode);
    choice += length + 1;
  }
}

static bool fits(char wanted, char given) {
  switch (wanted) {
    case 'd': return strchr("r_", given);
    case 'D': return strchr("R_", given);
    case 'e': return strchr("rR_", given);
    case 's': return strchr("rRi", given);
    case 'S': return strchr("Ri", given);
    case 'p': return strchr("r!i", given);
    default: return wanted == given;
  }
}

static bool all_fit(const char *wanted, const char *given) {
  if (strlen(wanted) != strlen(given)) return false;
  for (int i = 0; wanted[i]; i++) {
    if (!fits(wanted[i], given[i])) return false;
  }
  return true;
}

static void drop(char *name, const char *qualifier) {
  size_t length = strlen(qualifier);
  for (char *at = name; (at = strstr(at, qualifier)); at++) {
    if (at[length] && at[length] != '.') continue;
    memmove(at, at + length, strlen(at + length) + 1);
    return;
  }
}

void drop_hints(char *name) {
  static const char *const EVERYWHERE[] = {
      "::cta",   ".L1::no_allocate", ".L1::evict_first", ".L1::evict_last", ".L1::evict_normal",
      ".L2::64B", ".L2::128B",       ".L2::256B",        ".L2::cache_hint", NULL};
  // Threads run one at a time here, so every access is as strongly ordered as it can be.
  static const char *const IN_ACCESSES[] = {
      ".ca",      ".cg",      ".cs",      ".cv",  ".wb",  ".volatile", ".relaxed",
      ".acquire", ".release", ".acq_rel", ".cta", ".gpu", ".sys",      NULL};
  for (const char *const *hint = EVERYWHERE; *hint; hint++) drop(name, *hint);
  if (starts_with(name, "ld.") || starts_with(name, "st.") || starts_with(name, "atom.") ||
      starts_with(name, "red.")) {
    for (const char *const *hint = IN_ACCESSES; *hint; hint++) drop(name, *hint);
  }
}

bool is_known_opcode(const char *name) {
  for (Row *row = *bucket_of(name); row; row = row->next) {
    if (!strcmp(row->opcode.name, name)) return true;
  }
  return false;
}

const Opcode *find_opcode(const char *name, const char *given) {
  for (Row *row = *bucket_of(name); row; row = row->next) {
    const Opcode *opcode = &row->opcode;
    if (!strcmp(opcode->name, name) && all_fit(opcode->operands, given)) return opcode;
  }
  return NULL;
}
