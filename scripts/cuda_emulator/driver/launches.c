// Modules, and kernel launches, which are checked when they are queued and interpreted when the
// stream reaches them.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

typedef struct {
  Work work;
  Function *function;
  bool is_made_to_fault;
  Launch launch;
} QueuedLaunch;

static int num_modules;

Module *create_module(Card *card, Program program) {
  Module *module = create_handle(MODULE, card, sizeof(Module));
  module->program = program;
  module->number = ++num_modules;
  return module;
}

void log_ptx(const Module *module, const char *ptx) {
  char *escaped = malloc(6 * strlen(ptx) + 1);
  char *end = escaped;
  for (const char *c = ptx; *c; c++) {
    if (*c == '"' || *c == '\\' || *c < ' ') {
      end += sprintf(end, "\\u%04x", (u8)*c);
    } else {
      *end++ = *c;
    }
  }
  *end = '\0';
  log_event(module->handle.card->index, "module", ",\"module\":%d,\"ptx\":\"%s\"", module->number,
            escaped);
  free(escaped);
}

Status find_function(Module *module, const char *name, Function **function) {
  TRY(check_handle(module, MODULE));
  const Kernel *kernel = module->program.kernels;
  while (kernel && strcmp(kernel->name, name)) kernel = kernel->next;
  if (!kernel) return NOT_FOUND;
  *function = create_handle(FUNCTION, module->handle.card, sizeof(Function));
  (*function)->module = module;
  (*function)->kernel = kernel;
  if (kernel->static_shared_bytes < DEFAULT_SHARED_BYTES) {
    (*function)->max_dynamic_shared_bytes = DEFAULT_SHARED_BYTES - kernel->static_shared_bytes;
  }
  return SUCCESS;
}

static const char *find_region_locked(Card *card, u64 address, Region *region) {
  Allocation *allocation = find_allocation(address);
  if (!allocation) return "is out of bounds, or a use after free: no allocation holds it";
  if (!kernels_can_reach(card, allocation)) return "is of another card, without peer access";
  *region = (Region){.start = allocation->start,
                     .size = allocation->size,
                     .host = allocation->host,
                     .is_read_only = allocation->is_read_only,
                     .owner = add_reference(allocation)};
  return NULL;
}

static const char *find_region(Launch *launch, u64 address, Region *region) {
  pthread_mutex_lock(&driver_lock);
  const char *why = find_region_locked(launch->card, address, region);
  pthread_mutex_unlock(&driver_lock);
  return why;
}

static Status interpret(Stream *stream, const Module *module, Launch *launch) {
  static const Status FAULT_STATUSES[] = {[BAD_ADDRESS] = ILLEGAL_ADDRESS,
                                          [MISALIGNED] = MISALIGNED_ADDRESS,
                                          [UNDEFINED_BEHAVIOUR] = LAUNCH_FAILED};
  if (!stream->machine) stream->machine = create_machine();
  Outcome outcome;
  pthread_mutex_unlock(&driver_lock);
  run_launch(stream->machine, launch, &outcome);
  pthread_mutex_lock(&driver_lock);

  bool was_freed = false;
  for (int i = 0; i < outcome.num_regions; i++) {
    Allocation *allocation = outcome.regions[i].owner;
    if (!allocation) continue;  // It is a variable of the module.
    was_freed |= allocation->is_gone;
    drop_reference(allocation);
  }
  int card = stream->handle.card->index;
  if (outcome.profile) {
    log_event(card, "profile", ",\"module\":%d,%s", module->number, outcome.profile);
    free(outcome.profile);
  }
  if (outcome.fault) return violation(card, FAULT_STATUSES[outcome.fault], "%s", outcome.message);
  if (!was_freed) return SUCCESS;
  return violation(card, ILLEGAL_ADDRESS,
                   "use after free: memory was freed while kernel %s used it",
                   launch->kernel->name);
}

static Status launch_status(QueuedLaunch *queued, Stream *stream) {
  if (queued->is_made_to_fault) return ILLEGAL_ADDRESS;
  if (queued->function->module->handle.is_destroyed) {
    return violation(stream->handle.card->index, ILLEGAL_ADDRESS,
                     "use after free: the module of kernel %s was unloaded before it ran",
                     queued->launch.kernel->name);
  }
  if (!settings.runs_kernels) return SUCCESS;
  return interpret(stream, queued->function->module, &queued->launch);
}

static void run_queued_launch(Work *work, Stream *stream) {
  Card *card = stream->handle.card;
  if (card->error) return;
  Status status = launch_status((QueuedLaunch *)work, stream);
  if (!card->error) card->error = status;  // The card may have been lost meanwhile.
}

static const char *shape_problem(const Function *function, const Launch *launch) {
  const Kernel *kernel = function->kernel;
  const u32 *grid = launch->grid;
  const u32 *block = launch->block;
  if (!grid[0] || !grid[1] || !grid[2]) return "the grid is empty";
  if (grid[0] > MAX_GRID_X || grid[1] > MAX_GRID_YZ || grid[2] > MAX_GRID_YZ) {
    return "the grid is too large";
  }
  double num_threads = (double)block[0] * block[1] * block[2];
  if (num_threads == 0) return "the block is empty";
  if (num_threads > MAX_THREADS || block[2] > MAX_BLOCK_Z) return "the block is too large";
  if (kernel->max_threads && num_threads > kernel->max_threads) {
    return "the block is larger than the kernel's .maxntid";
  }
  if (kernel->required_block[0] && memcmp(block, kernel->required_block, 3 * sizeof *block)) {
    return "the block is not the kernel's .reqntid";
  }
  if (launch->dynamic_shared_bytes > function->max_dynamic_shared_bytes) {
    return "that is more shared memory than the function's attribute allows";
  }
  return NULL;
}

Status check_arguments(Function *function, const Launch *launch, void *const *params) {
  TRY(check_handle(function, FUNCTION));
  TRY(check_handle(function->module, MODULE));
  const char *name = function->kernel->name;
  int card = function->handle.card->index;
  if (function->kernel->num_params && !params) {
    return violation(card, INVALID_VALUE, "kernel %s is given no parameters", name);
  }
  const char *problem = shape_problem(function, launch);
  if (!problem) return SUCCESS;
  const u32 *grid = launch->grid;
  const u32 *block = launch->block;
  return violation(card, INVALID_VALUE,
                   "kernel %s is launched with grid %u,%u,%u, block %u,%u,%u "
                   "and %u shared bytes: %s",
                   name, grid[0], grid[1], grid[2], block[0], block[1], block[2],
                   launch->dynamic_shared_bytes, problem);
}

void copy_params(const Kernel *kernel, void *const *params, Launch *launch) {
  for (int i = 0; i < kernel->num_params; i++) {
    memcpy(&launch->params[i], params[i], kernel->param_bytes[i]);
  }
}

static Status check_launch(Stream *stream, Function *function, const Launch *launch,
                           void *const *params) {
  Card *current;
  TRY(usable_card(&current));
  TRY(check_handle(stream, STREAM));
  TRY(check_arguments(function, launch, params));
  const char *name = function->kernel->name;
  int card = stream->handle.card->index;
  if (function->handle.card != stream->handle.card) {
    return violation(card, INVALID_HANDLE,
                     "kernel %s was loaded on card %d, and is launched on a stream of card %d",
                     name, function->handle.card->index, card);
  }
  if (current != stream->handle.card) {
    return violation(card, INVALID_HANDLE,
                     "kernel %s is launched on a stream of card %d "
                     "while card %d's context is current",
                     name, card, current->index);
  }
  return SUCCESS;
}

Status queue_launch(Stream *stream, Function *function, const Launch *launch, void *const *params) {
  TRY(check_launch(stream, function, launch, params));
  Card *card = stream->handle.card;
  const Kernel *kernel = function->kernel;
  bool is_made_to_fault = is_injected(KERNEL_FAULT);
  if (is_made_to_fault) log_event(card->index, "injected", ",\"kind\":\"kernel-fault\"");
  if (is_injected(LOST_CARD)) {
    log_event(card->index, "injected", ",\"kind\":\"lost-card\"");
    card->is_lost = true;
    card->error = UNKNOWN;
    return card->error;
  }
  log_event(card->index, "launch", ",\"kernel\":\"%s\",\"grid\":[%u,%u,%u],\"block\":[%u,%u,%u]",
            kernel->name, launch->grid[0], launch->grid[1], launch->grid[2], launch->block[0],
            launch->block[1], launch->block[2]);
  bool follows_launch = stream->has_open_kernels;
  stream->has_open_work = true;
  stream->has_open_kernels = true;
  if (!settings.runs_kernels && !settings.holds && !is_made_to_fault) return SUCCESS;

  QueuedLaunch *queued = malloc(sizeof *queued);
  *queued = (QueuedLaunch){{.run = run_queued_launch}, function, is_made_to_fault, *launch};
  queued->launch.kernel = kernel;
  queued->launch.find_region = find_region;
  queued->launch.card = card;
  queued->launch.is_profiled = settings.profiles;
  queued->launch.sampling = settings.sampling;
  // Any kernel that follows another is checked for overlap, whether or not an edge asks for it.
  queued->launch.overlapped |= follows_launch;
  copy_params(kernel, params, &queued->launch);
  enqueue(stream, &queued->work);
  return SUCCESS;
}
