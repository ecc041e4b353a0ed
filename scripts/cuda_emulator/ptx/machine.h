// The interpreter's state, and what an opcode's handler may call.
//
// An instruction runs for a whole warp at once. A register is a plane: 32 bits for each of the 32
// lanes. A 64-bit register is two planes in a row, the low half first. An immediate operand is two
// planes in the kernel's constants, so a handler reads registers and immediates alike.
#pragma once

#include <setjmp.h>
#include <string.h>

#include "byte_set.h"
#include "list.h"
#include "ptx.h"

enum { WARP_SIZE = 32, MAX_WARPS = 32, MAX_OPERANDS = 137, MAX_ACCESS_BYTES = 16 };
#define ALL_LANES 0xFFFFFFFFu
#define FOR_ALL_LANES(lane) for (int lane = 0; lane < WARP_SIZE; lane++)
#define FOR_LANES_IN(lane, mask) \
  for (u32 rest = (mask), lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

typedef struct Plane {
  _Alignas(32) u32 lanes[WARP_SIZE];
} Plane;

// The planes with which every warp's registers begin.
enum {
  PLANE_TID = 0,  // Each of these four has x, y and z.
  PLANE_NTID = 3,
  PLANE_CTAID = 6,
  PLANE_NCTAID = 9,
  PLANE_LANEID = 12,
  PLANE_SINK = 13,  // The operand `_`, which is two planes.
  NUM_SPECIAL_PLANES = 15,
};

enum { REGISTERS, CONSTANTS };

typedef struct {
  u32 plane;
  int32_t offset;  // What an address adds to its base, or the index of a label's instruction.
  u8 bank;         // REGISTERS or CONSTANTS.
  bool is_wide;    // It has 64 bits.
  bool is_predicate;
  bool is_negated;
} Operand;

typedef struct Instruction Instruction;
typedef struct Warp Warp;
typedef struct Profile Profile;
typedef void Handler(Warp *warp, const Instruction *instruction);

typedef enum {
  PLAIN,       // The handler runs for the active lanes.
  COLLECTIVE,  // The handler runs once all 32 lanes have arrived.
  BARRIER,
  BRANCH,
  EXIT,
} Flow;

typedef enum { NO_SPACE, GLOBAL, GLOBAL_NON_COHERENT, SHARED, PARAM } Space;

enum { SM_90A = 900 };  // Only that one target has the opcode.

// A row of the table of opcodes.
typedef struct {
  // The operands that it takes, a letter each, with vectors in braces as in "{dd}S":
  //   d  a destination of up to 32 bits     s  a source of any width
  //   D  a destination of 64 bits           S  a source of 64 bits
  //   e  a destination of either width      p  a predicate, which may be negated
  //   m  an address in brackets             l  a label
  //   i  an immediate                       |  comes between two destinations
  //   f  a decimal fraction, whose value is dropped
  char operands[MAX_OPERANDS + 16];
  Handler *handler;
  Flow flow;
  int variant;  // For a handler that serves several opcodes.
  int target;   // The earliest that has it, such as 80 for sm_80, or SM_90A.
  // For an opcode that accesses memory:
  Space space;
  int element_bytes;
  int num_elements;
  const char *name;  // `add_opcode` sets it.
} Opcode;

enum { MIN_OPERAND_SLOTS = 5 };

struct Instruction {
  const Opcode *opcode;
  bool is_guarded;
  Operand guard;
  int line;
  int num_operands;
  // The elements of a vector are operands of their own. Zeros follow, up to MIN_OPERAND_SLOTS.
  Operand *operands;
};

struct Warp {
  Machine *machine;
  Plane *banks[2];
  u32 first_thread;
  u32 live;    // The lanes that have not exited.
  u32 parked;  // The lanes that wait at a barrier or at a collective instruction.
  u32 active;  // The lanes that the current instruction runs for.
  u32 before_grid_wait;  // The lanes that have yet to run the kernel's griddepcontrol.wait.
  u16 num_syncs;         // How often it has run bar.warp.sync.
  bool has_wgmma_fence;
  const Instruction *current;
  u32 next[WARP_SIZE];  // The index of each lane's next instruction.
};

// A thread, or several, that touched shared memory.
typedef struct {
  u16 who;
  u16 num_syncs;  // Its warp's, at the time.
} User;

// What has happened to one granule of shared memory.
typedef struct {
  u32 epoch;  // The three users are of this epoch.
  User writer;
  User reader;
  User updater;    // With an atomic.
  u32 written_at;  // The machine's num_proxy_fences at the last write, or 0 if there was none.
  u16 last_writer;
  u16 num_wgmma_reads;  // That are not waited for yet.
  bool is_being_copied;
} SharedUse;

typedef struct {
  u32 group;
  u32 address;
  u32 size;
  char data[MAX_ACCESS_BYTES];
} PendingCopy;

// A thread's cp.async copies, oldest first.
typedef struct {
  LIST(PendingCopy) pending;
  u32 num_groups;  // That are committed.
} CopyQueue;

typedef struct {
  u32 group;
  u32 address;
} PendingRead;

// The matrix rows in shared memory that a warp's wgmma instructions are reading, oldest first.
typedef struct {
  LIST(PendingRead) pending;
  u32 num_groups;
} WgmmaQueue;

enum { MAX_SHARED_BYTES = 227 << 10, MAX_BLOCK_THREADS = MAX_WARPS * WARP_SIZE };

struct Machine {
  Launch *launch;
  Outcome *outcome;
  bool has_triggered_early;  // Some thread ran launch_dependents before griddepcontrol.wait.
  u32 block_index[3];
  u32 shared_bytes;
  int granule_shift;  // The logarithm of the kernel's shared_granule.
  u32 epoch;  // Changes at each barrier, and with each block.
  Region *last_region;
  jmp_buf on_fault;
  Profile *profile;   // May be NULL.
  jmp_buf on_probed;  // Ends a block that is only probed for real work.
  Plane *registers;
  size_t num_planes;
  Warp warps[MAX_WARPS];
  _Alignas(16) char shared[MAX_SHARED_BYTES];
  SharedUse shared_uses[MAX_SHARED_BYTES];
  CopyQueue copies[MAX_BLOCK_THREADS];
  WgmmaQueue wgmmas[MAX_WARPS];
  u32 num_proxy_fences;              // In this block, counted from 1.
  u32 fenced_at[MAX_BLOCK_THREADS];  // Its value after each thread's last fence.proxy.async.
  // What has been written to global memory:
  ByteSet writes;                                // By this launch.
  ByteSet past_writes[NUM_REMEMBERED_LAUNCHES];  // By the launches before it, the latest first.
  ByteSet earlier_writes;                        // By those of them that this one may overlap.
  bool has_waited_for_grid;                      // Some thread has run griddepcontrol.wait.
};

static inline bool starts_with(const char *text, const char *start) {
  return !strncmp(text, start, strlen(start));
}

static inline Plane *planes_of(const Warp *warp, Operand operand) {
  return warp->banks[operand.bank] + operand.plane;
}

// execute.c

u32 lanes_where(const Warp *warp, Operand predicate);
void write_active_lanes(u32 active, Plane *destination, const Plane *result);

// Ends the launch. The message gains the kernel's name, the line, the block and the thread.
_Noreturn void fault(Warp *warp, int lane, Fault kind, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

// Writes the active lanes of a result of one or two planes.
static inline void write_result(Warp *warp, Operand operand, const Plane *result, int num_planes) {
  Plane *destination = planes_of(warp, operand);
  for (int i = 0; i < num_planes; i++) {
    if (warp->active == ALL_LANES) {
      destination[i] = result[i];
    } else {
      write_active_lanes(warp->active, destination + i, result + i);
    }
  }
}

// opcodes.c

// Adds a row under each name that a pattern stands for: "add{,.rn}.f32" stands for two.
void add_opcode(const char *pattern, Opcode opcode);
// Removes the qualifiers that make no difference here, such as hints to the caches.
void drop_hints(char *name);
bool is_known_opcode(const char *name);
// `given` has a letter for each operand: r and R for registers of up to 32 and of 64 bits, i for an
// immediate, ! for a negated predicate, _ for the sink, and m, l, f and | as above.
const Opcode *find_opcode(const char *name, const char *given);
