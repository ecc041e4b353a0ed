// The profile of a launch. docs/emulator.md defines each count.
#include "profile.h"

#include <stdio.h>

enum { NUM_BANKS = 32, BANK_BYTES = 4, NO_ARGUMENT = MAX_PARAMS };

typedef struct {
  u64 bytes;
  u64 transactions;
} Traffic;

typedef struct {
  u64 executions;
  Traffic global;
  u64 wavefronts;
  u64 ideal_wavefronts;
  u32 awaiting_warps;  // Those that have run it since their last matrix instruction.
  bool is_in_main_loop;
} InstructionCounts;

typedef struct {
  Traffic traffic;
  ByteSet touched;
} ArgumentCounts;

struct Profile {
  u64 num_started;  // These three count blocks.
  u64 num_working;
  u64 num_whole;  // Of the working ones.
  u64 num_products;
  bool is_working;  // These four are of the present block.
  bool is_probe;
  u32 multiplying_warps;
  LIST(u32) awaiting[MAX_WARPS];  // The instructions that have each warp in `awaiting_warps`.
  ArgumentCounts arguments[MAX_PARAMS + 1][2];
  InstructionCounts instructions[];
};

void begin_profile(Machine *machine) {
  size_t bytes = machine->launch->kernel->num_instructions * sizeof(InstructionCounts);
  machine->profile = calloc(1, sizeof(Profile) + bytes);
}

static void forget_awaiting(Profile *profile, int warp_index) {
  for (u32 i = 0; i < profile->awaiting[warp_index].length; i++) {
    profile->instructions[profile->awaiting[warp_index].items[i]].awaiting_warps &=
        ~(1u << warp_index);
  }
  profile->awaiting[warp_index].length = 0;
}

bool begin_block(Machine *machine) {
  Profile *profile = machine->profile;
  if (!profile) return true;
  Sampling sampling = machine->launch->sampling;
  profile->is_probe = sampling.num_whole && profile->num_working >= sampling.num_whole;
  if (profile->is_probe && profile->num_working - sampling.num_whole >= sampling.num_probes) {
    return false;
  }
  profile->num_started++;
  profile->is_working = false;
  profile->multiplying_warps = 0;
  for (int i = 0; i < MAX_WARPS; i++) forget_awaiting(profile, i);
  return true;
}

static void note_real_work(Machine *machine) {
  Profile *profile = machine->profile;
  if (profile->is_working) return;
  profile->is_working = true;
  profile->num_working++;
  if (profile->is_probe) longjmp(machine->on_probed, 1);
  profile->num_whole++;
}

// An instruction is in the main loop if a warp runs it between two of its matrix instructions.
static InstructionCounts *current_counts(Warp *warp) {
  Profile *profile = warp->machine->profile;
  u32 index = warp->current - warp->machine->launch->kernel->code;
  InstructionCounts *counts = &profile->instructions[index];
  int warp_index = warp->first_thread / WARP_SIZE;
  if ((profile->multiplying_warps & ~counts->awaiting_warps) >> warp_index & 1) {
    counts->awaiting_warps |= 1u << warp_index;
    APPEND(profile->awaiting[warp_index], index);
  }
  return counts;
}

void count_matrix(Warp *warp, u32 num_products) {
  Profile *profile = warp->machine->profile;
  if (!profile) return;
  note_real_work(warp->machine);
  profile->num_products += num_products;
  int warp_index = warp->first_thread / WARP_SIZE;
  profile->multiplying_warps |= 1u << warp_index;
  current_counts(warp)->executions++;
  for (u32 i = 0; i < profile->awaiting[warp_index].length; i++) {
    profile->instructions[profile->awaiting[warp_index].items[i]].is_in_main_loop = true;
  }
  forget_awaiting(profile, warp_index);
}

// The pointer argument that is nearest below an address, in the same allocation.
static int argument_of(const Machine *machine, u64 address) {
  const Launch *launch = machine->launch;
  const Outcome *outcome = machine->outcome;
  u64 nearest = UINT64_MAX;
  for (const Region *each = outcome->regions; each < outcome->regions + outcome->num_regions;
       each++) {
    if (address - each->start < each->size) nearest = each->start;
  }
  int found = NO_ARGUMENT;
  for (int i = launch->kernel->num_params; i--;) {
    if (launch->params[i] >= nearest && launch->params[i] <= address) {
      nearest = launch->params[i];
      found = i;
    }
  }
  return found;
}

void count_global(Warp *warp, Direction direction, u32 lanes, const u64 addresses[WARP_SIZE],
                  u32 size) {
  Machine *machine = warp->machine;
  Profile *profile = machine->profile;
  if (!profile || !lanes) return;
  if (direction == STORE && !machine->launch->kernel->has_matrix) note_real_work(machine);
  if (profile->is_probe) return;

  u64 sectors[WARP_SIZE];
  u32 bytes[WARP_SIZE];  // A bit for each byte of the sector.
  int num_sectors = 0;
  u64 highest = 0;
  FOR_LANES_IN(lane, lanes) {
    u64 sector = addresses[lane] / SECTOR_BYTES;
    int i = sector > highest ? -1 : num_sectors - 1;
    while (i >= 0 && sectors[i] != sector) i--;
    if (i < 0) {
      i = num_sectors++;
      sectors[i] = sector;
      bytes[i] = 0;
      if (sector > highest) highest = sector;
    }
    bytes[i] |= ((1u << size) - 1) << addresses[lane] % SECTOR_BYTES;
  }
  int index = argument_of(machine, addresses[__builtin_ctz(lanes)]);
  ArgumentCounts *argument = &profile->arguments[index][direction];
  InstructionCounts *counts = current_counts(warp);
  counts->executions++;
  for (int i = 0; i < num_sectors; i++) {
    add_bytes(&argument->touched, sectors[i] * SECTOR_BYTES, 1);
    argument->traffic.bytes += __builtin_popcount(bytes[i]);
    counts->global.bytes += __builtin_popcount(bytes[i]);
  }
  argument->traffic.transactions += num_sectors;
  counts->global.transactions += num_sectors;
}

// The most distinct addresses that any one bank serves. Each access is aligned to its size, so two
// of them share all their banks or none.
static u32 count_wavefronts(u32 lanes, const u64 addresses[WARP_SIZE]) {
  u32 words[NUM_BANKS][WARP_SIZE];
  u8 num_words[NUM_BANKS] = {0};
  u32 most = 0;
  FOR_LANES_IN(lane, lanes) {
    u32 word = addresses[lane] / BANK_BYTES;
    u32 bank = word % NUM_BANKS;
    u32 i = 0;
    while (i < num_words[bank] && words[bank][i] != word) i++;
    if (i == num_words[bank]) words[bank][num_words[bank]++] = word;
    if (num_words[bank] > most) most = num_words[bank];
  }
  return most;
}

void count_shared(Warp *warp, u32 lanes, const u64 addresses[WARP_SIZE], u32 size) {
  Profile *profile = warp->machine->profile;
  if (!profile || profile->is_probe) return;
  InstructionCounts *counts = current_counts(warp);
  u32 lanes_at_once = size > BANK_BYTES ? NUM_BANKS * BANK_BYTES / size : WARP_SIZE;
  for (u32 first = 0; first < WARP_SIZE; first += lanes_at_once) {
    u32 group = lanes & ((1ull << lanes_at_once) - 1) << first;
    counts->wavefronts += count_wavefronts(group, addresses);
    counts->ideal_wavefronts += group != 0;
  }
}

static void print_arguments(FILE *file, Profile *profile, const char *name, Direction direction) {
  fprintf(file, ",\"%s\":[", name);
  const char *comma = "";
  for (int i = 0; i <= NO_ARGUMENT; i++) {
    ArgumentCounts *counts = &profile->arguments[i][direction];
    if (!counts->traffic.transactions) continue;
    fprintf(file, "%s{\"argument\":%d,\"bytes\":%lu,\"transactions\":%lu,\"sectors\":%lu}", comma,
            i == NO_ARGUMENT ? -1 : i, counts->traffic.bytes, counts->traffic.transactions,
            count_sectors(&counts->touched));
    clear_bytes(&counts->touched);
    comma = ",";
  }
  fputs("]", file);
}

static void print_instructions(FILE *file, const Profile *profile, const Kernel *kernel) {
  fputs(",\"instructions\":[", file);
  const char *comma = "";
  for (u32 i = 0; i < kernel->num_instructions; i++) {
    const InstructionCounts *counts = &profile->instructions[i];
    if (!counts->executions && !counts->wavefronts) continue;
    fprintf(file,
            "%s{\"line\":%d,\"opcode\":\"%s\",\"is_in_main_loop\":%s,\"bytes\":%lu,"
            "\"transactions\":%lu,\"wavefronts\":%lu,\"ideal_wavefronts\":%lu}",
            comma, kernel->code[i].line, kernel->code[i].opcode->name,
            counts->is_in_main_loop ? "true" : "false", counts->global.bytes,
            counts->global.transactions, counts->wavefronts, counts->ideal_wavefronts);
    comma = ",";
  }
  fputs("]", file);
}

char *end_profile(Machine *machine) {
  Profile *profile = machine->profile;
  const Launch *launch = machine->launch;
  char *text;
  size_t length;
  FILE *file = open_memstream(&text, &length);
  fprintf(file,
          "\"kernel\":\"%s\",\"threads\":%u,\"shared_bytes\":%u,\"workgroups\":%lu,\"started\":%lu,"
          "\"working\":%lu,\"whole\":%lu,\"products\":%lu",
          launch->kernel->name, launch->block[0] * launch->block[1] * launch->block[2],
          machine->shared_bytes, (u64)launch->grid[0] * launch->grid[1] * launch->grid[2],
          profile->num_started, profile->num_working, profile->num_whole, profile->num_products);
  print_arguments(file, profile, "loads", LOAD);
  print_arguments(file, profile, "stores", STORE);
  print_instructions(file, profile, launch->kernel);
  fclose(file);
  for (int i = 0; i < MAX_WARPS; i++) free(profile->awaiting[i].items);
  free(profile);
  machine->profile = NULL;
  return text;
}
