// What the driver sees of the PTX interpreter: parsing a module, and running one launch.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

enum { MAX_PARAMS = 64, MAX_REGIONS = 64, MESSAGE_BYTES = 400 };
enum { NUM_REMEMBERED_LAUNCHES = 64 };

// A module's variable in global memory.
typedef struct Variable {
  struct Variable *next;
  u64 address;
  u64 size;
  char bytes[];
} Variable;

typedef struct Kernel {
  struct Kernel *next;  // In its module.
  char *name;
  int num_params;
  u8 param_bytes[MAX_PARAMS];
  u32 max_threads;          // From .maxntid, or 0.
  u32 required_block[3];    // From .reqntid, or zeros.
  u32 static_shared_bytes;  // Dynamic shared memory follows these.
  u32 shared_granule;       // Races are tracked in pieces of this many bytes.
  bool has_matrix;          // It has mma or wgmma.
  bool has_grid_wait;       // It has griddepcontrol.wait.
  u32 num_planes;           // The size of one warp's registers.
  Variable *variables;      // Of its module, up to the end of the kernel.
  struct Plane *constants;
  u32 num_instructions;
  struct Instruction *code;
} Kernel;

typedef struct {
  int version;             // 78 for PTX 7.8.
  int target;              // 80 for sm_80.
  bool is_target_specific;  // As sm_90a is. It runs on no later card.
  Kernel *kernels;
} Program;

// Decodes every kernel of a module. On failure, `message` names what was refused.
bool parse_ptx(const char *text, Program *program, char message[MESSAGE_BYTES]);

// An allocation, as a kernel sees it.
typedef struct {
  u64 start;
  u64 size;
  char *host;
  bool is_read_only;
  bool was_written;  // By this launch.
  void *owner;       // For the driver's use.
} Region;

typedef enum { NO_FAULT, BAD_ADDRESS, MISALIGNED, UNDEFINED_BEHAVIOUR } Fault;

// Which blocks of a profiled launch run. A sampled launch also skips the matrix arithmetic.
typedef struct {
  u64 num_whole;   // So many working blocks run to their end. 0 means that it is not sampled.
  u64 num_probes;  // Then so many more run up to their first real work.
} Sampling;

typedef struct Launch {
  const Kernel *kernel;
  u32 grid[3];
  u32 block[3];
  u32 dynamic_shared_bytes;
  u64 params[MAX_PARAMS];
  bool is_profiled;
  Sampling sampling;
  u64 overlapped;  // Bit n is set if the machine's launch n + 1 before this may still be running.
  // Fills in the region that holds an address and returns NULL, or returns why there is none.
  const char *(*find_region)(struct Launch *launch, u64 address, Region *region);
  void *card;  // For `find_region`.
} Launch;

typedef struct {
  Fault fault;
  char message[MESSAGE_BYTES];
  char *profile;  // If the launch is profiled: members of a JSON object, for the caller to free.
  int num_regions;
  Region regions[MAX_REGIONS];  // All that `find_region` gave.
} Outcome;

// Holds registers and shared memory between launches. One thread may use it at a time.
typedef struct Machine Machine;
Machine *create_machine(void);
void destroy_machine(Machine *machine);

// Runs every block, and stops at the first fault.
void run_launch(Machine *machine, Launch *launch, Outcome *outcome);
