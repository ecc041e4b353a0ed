// libcuda.so: the calls of NVIDIA's driver API that IREE and sharkrun make. The signatures and the
// constants are those of cuda.h, with the emulator's own types in place of the opaque ones.
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "cuda.h"

enum { DRIVER_VERSION = 12080 };

bool is_initialised;

// Errors

#define NAME_CASE(name, value, hip_name, description) \
  case name: *text = "CUDA_ERROR_" #name; return SUCCESS;
#define DESCRIPTION_CASE(name, value, hip_name, description) \
  case name: *text = description; return SUCCESS;

API Status cuGetErrorName(Status status, const char **text) {
  switch (status) {
    case SUCCESS: *text = "CUDA_SUCCESS"; return SUCCESS;
    STATUSES(NAME_CASE)
  }
  *text = NULL;
  return INVALID_VALUE;
}

API Status cuGetErrorString(Status status, const char **text) {
  switch (status) {
    case SUCCESS: *text = "no error"; return SUCCESS;
    STATUSES(DESCRIPTION_CASE)
  }
  *text = NULL;
  return INVALID_VALUE;
}

// Devices

// The most that a block may opt in to. It is the one limit that follows the compute capability.
static int max_shared_bytes(void) {
  switch (settings.capability) {
    case 80:
    case 87: return 163 << 10;
    case 86:
    case 89:
    case 120: return 99 << 10;
    default: return OPT_IN_SHARED_BYTES;
  }
}

API Status cuInit(unsigned flags) {
  ENTER;
  if (flags) return INVALID_VALUE;
  is_initialised = true;
  return settings.num_cards ? SUCCESS : NO_DEVICE;
}

API Status cuDriverGetVersion(int *version) {
  *version = DRIVER_VERSION;
  return SUCCESS;
}

API Status cuDeviceGetCount(int *count) {
  NEEDS_INIT;
  *count = settings.num_cards;
  return SUCCESS;
}

API Status cuDeviceGet(int *device, int ordinal) {
  NEEDS_CARD(ordinal);
  *device = ordinal;
  return SUCCESS;
}

API Status cuDeviceGetName(char *name, int size, int device) {
  NEEDS_CARD(device);
  snprintf(name, size, "Emulated NVIDIA card");
  return SUCCESS;
}

API Status cuDeviceGetUuid(char uuid[16], int device) {
  NEEDS_CARD(device);
  memset(uuid, device + 1, 16);
  return SUCCESS;
}

API Status cuDeviceGetAttribute(int *value, int attribute, int device) {
  NEEDS_CARD(device);
  const struct {
    int attribute;
    int value;
  } attributes[] = {
      {1, MAX_THREADS},                // MAX_THREADS_PER_BLOCK
      {2, MAX_THREADS},                // MAX_BLOCK_DIM_X
      {3, MAX_THREADS},                // MAX_BLOCK_DIM_Y
      {4, MAX_BLOCK_Z},                // MAX_BLOCK_DIM_Z
      {5, MAX_GRID_X},                 // MAX_GRID_DIM_X
      {6, MAX_GRID_YZ},                // MAX_GRID_DIM_Y
      {7, MAX_GRID_YZ},                // MAX_GRID_DIM_Z
      {8, DEFAULT_SHARED_BYTES},       // MAX_SHARED_MEMORY_PER_BLOCK
      {10, 32},                        // WARP_SIZE
      {12, 65536},                     // MAX_REGISTERS_PER_BLOCK
      {13, 1980000},                   // CLOCK_RATE
      {16, 132},                       // MULTIPROCESSOR_COUNT
      {17, 0},                         // KERNEL_EXEC_TIMEOUT
      {18, 0},                         // INTEGRATED
      {19, 1},                         // CAN_MAP_HOST_MEMORY
      {38, 50 << 20},                  // L2_CACHE_SIZE
      {39, 2048},                      // MAX_THREADS_PER_MULTIPROCESSOR
      {41, 1},                         // UNIFIED_ADDRESSING
      {75, settings.capability / 10},  // COMPUTE_CAPABILITY_MAJOR
      {76, settings.capability % 10},  // COMPUTE_CAPABILITY_MINOR
      {81, 228 << 10},                 // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
      {82, 65536},                     // MAX_REGISTERS_PER_MULTIPROCESSOR
      {83, 1},                         // MANAGED_MEMORY
      {88, 0},                         // PAGEABLE_MEMORY_ACCESS
      {89, 1},                         // CONCURRENT_MANAGED_ACCESS
      {97, max_shared_bytes()},        // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
      {106, 32},                       // MAX_BLOCKS_PER_MULTIPROCESSOR
      {113, 1},                        // READ_ONLY_HOST_REGISTER_SUPPORTED
      {114, 1},                        // TIMELINE_SEMAPHORE_INTEROP_SUPPORTED
      {115, 1},                        // MEMORY_POOLS_SUPPORTED
      {122, 1},                        // CAN_USE_64_BIT_STREAM_MEM_OPS
      {126, 4},                        // MEM_SYNC_DOMAIN_COUNT
  };
  for (size_t i = 0; i < sizeof attributes / sizeof *attributes; i++) {
    if (attributes[i].attribute == attribute) {
      *value = attributes[i].value;
      return SUCCESS;
    }
  }
  return violation(device, INVALID_VALUE, "unknown device attribute %d", attribute);
}

API Status cuDeviceCanAccessPeer(int *can_access, int device, int peer_device) {
  NEEDS_CARD(device);
  Card *peer;
  TRY(find_card(peer_device, &peer));
  *can_access = peer != card;
  return SUCCESS;
}

// Contexts

API Status cuDevicePrimaryCtxRetain(Card **context, int device) {
  NEEDS_INIT;
  return retain_context(device, context);
}

API Status cuDevicePrimaryCtxRelease_v2(int device) {
  NEEDS_INIT;
  return release_context(device);
}

API Status cuCtxGetCurrent(Card **context) {
  NEEDS_INIT;
  *context = current_context();
  return SUCCESS;
}

API Status cuCtxSetCurrent(Card *context) {
  NEEDS_INIT;
  return set_context(context);
}

API Status cuCtxPushCurrent_v2(Card *context) {
  NEEDS_INIT;
  return push_context(context);
}

API Status cuCtxPopCurrent_v2(Card **context) {
  NEEDS_INIT;
  return pop_context(context);
}

API Status cuCtxEnablePeerAccess(Card *peer, unsigned flags) {
  NEEDS_CONTEXT;
  return flags ? INVALID_VALUE : enable_peer_access(card, peer);
}

API Status cuCtxSynchronize(void) {
  NEEDS_CONTEXT;
  return synchronize_card(card);
}

// Memory

API Status cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
  NEEDS_CONTEXT;
  *free_bytes = settings.card_bytes - card->bytes_in_use;
  *total_bytes = settings.card_bytes;
  return SUCCESS;
}

API Status cuMemAlloc_v2(u64 *address, size_t size) {
  NEEDS_CONTEXT;
  return allocate(card, DEVICE, NULL, size, address);
}

API Status cuMemAllocManaged(u64 *address, size_t size, unsigned flags) {
  NEEDS_CONTEXT;
  return allocate(card, MANAGED, NULL, size, address);
}

API Status cuMemPrefetchAsync(u64 address, size_t size, int device, Stream *stream) {
  NEEDS_CONTEXT;
  const Allocation *allocation = find_allocation(address);
  if (allocation && allocation->kind == MANAGED) return SUCCESS;
  return violation(card->index, INVALID_VALUE, "%#lx is not managed memory", address);
}

API Status cuMemFree_v2(u64 address) {
  NEEDS_CONTEXT;
  return address ? free_memory(address, CARD_MEMORY) : SUCCESS;
}

API Status cuMemHostAlloc(u64 *address, size_t size, unsigned flags) {
  NEEDS_CONTEXT;
  return allocate(card, PINNED, NULL, size, address);
}

API Status cuMemFreeHost(u64 address) {
  NEEDS_CONTEXT;
  return free_memory(address, 1 << PINNED);
}

API Status cuMemHostRegister_v2(void *host, size_t size, unsigned flags) {
  enum { READ_ONLY = 8 };
  NEEDS_CONTEXT;
  return register_memory(card, host, size, flags & READ_ONLY);
}

API Status cuMemHostUnregister(u64 address) {
  NEEDS_CONTEXT;
  return unregister_memory(address);
}

API Status cuMemHostGetDevicePointer_v2(u64 *address, u64 host, unsigned flags) {
  NEEDS_CONTEXT;
  return device_pointer_of(host, address);
}

// Memory pools

typedef struct {
  Location location;
  int flags;  // 0 for no access.
} AccessDescription;

API Status cuMemPoolCreate(Pool **pool, const PoolProperties *properties) {
  NEEDS_INIT;
  return create_pool(properties->location.card, pool);
}

API Status cuMemPoolDestroy(Pool *pool) {
  NEEDS_INIT;
  return destroy_handle(pool, POOL);
}

API Status cuMemPoolSetAccess(Pool *pool, const AccessDescription *descriptions, size_t count) {
  NEEDS_INIT;
  TRY(check_handle(pool, POOL));
  for (size_t i = 0; i < count; i++) {
    Card *card;
    TRY(find_card(descriptions[i].location.card, &card));
    pool->accessors &= ~(1 << card->index);
    if (descriptions[i].flags) pool->accessors |= 1 << card->index;
  }
  return SUCCESS;
}

API Status cuMemPoolSetAttribute(Pool *pool, int attribute, const u64 *value) {
  NEEDS_INIT;
  return set_pool_attribute(pool, attribute, value);
}

API Status cuMemPoolGetAttribute(Pool *pool, int attribute, u64 *value) {
  NEEDS_INIT;
  return get_pool_attribute(pool, attribute, value);
}

// An emulated pool keeps no memory in reserve, so there is nothing to trim.
API Status cuMemPoolTrimTo(Pool *pool, size_t size) {
  NEEDS_INIT;
  return check_handle(pool, POOL);
}

API Status cuMemAllocFromPoolAsync(u64 *address, size_t size, Pool *pool, Stream *stream) {
  NEEDS_INIT;
  return allocate_in_order(stream, pool, size, address);
}

API Status cuMemFreeAsync(u64 address, Stream *stream) {
  NEEDS_INIT;
  return queue_free(stream, address);
}

// Copies and fills

API Status cuMemcpyAsync(u64 destination, u64 source, size_t size, Stream *stream) {
  NEEDS_CONTEXT;
  return queue_copy(stream, destination, source, size);
}

API Status cuMemcpyHtoDAsync_v2(u64 destination, u64 source, size_t size, Stream *stream) {
  NEEDS_CONTEXT;
  return queue_copy(stream, destination, source, size);
}

API Status cuMemsetD8Async(u64 destination, u8 value, size_t count, Stream *stream) {
  NEEDS_CONTEXT;
  return queue_fill(stream, destination, value, sizeof value, count);
}

API Status cuMemsetD16Async(u64 destination, u16 value, size_t count, Stream *stream) {
  NEEDS_CONTEXT;
  return queue_fill(stream, destination, value, sizeof value, count);
}

API Status cuMemsetD32Async(u64 destination, u32 value, size_t count, Stream *stream) {
  NEEDS_CONTEXT;
  return queue_fill(stream, destination, value, sizeof value, count);
}

// Streams and events

API Status cuStreamCreate(Stream **stream, unsigned flags) {
  NEEDS_CONTEXT;
  return create_stream(card, stream);
}

API Status cuStreamDestroy_v2(Stream *stream) {
  NEEDS_INIT;
  return destroy_stream(stream);
}

API Status cuStreamSynchronize(Stream *stream) {
  NEEDS_INIT;
  return synchronize_stream(stream);
}

API Status cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
  NEEDS_INIT;
  return wait_on_stream(stream, event);
}

API Status cuEventCreate(Event **event, unsigned flags) {
  NEEDS_CONTEXT;
  *event = create_handle(EVENT, card, sizeof(Event));
  return SUCCESS;
}

API Status cuEventDestroy_v2(Event *event) {
  NEEDS_INIT;
  return destroy_handle(event, EVENT);
}

API Status cuEventRecord(Event *event, Stream *stream) {
  NEEDS_INIT;
  return record_event(event, stream);
}

API Status cuEventQuery(Event *event) {
  NEEDS_INIT;
  return query_event(event);
}

API Status cuEventSynchronize(Event *event) {
  NEEDS_INIT;
  return synchronize_event(event);
}

// Modules and launches

API Status cuModuleLoadDataEx(Module **module, const char *ptx, unsigned num_options, int *options,
                              void **values) {
  NEEDS_CONTEXT;
  Program program;
  char message[MESSAGE_BYTES];
  if (!parse_ptx(ptx, &program, message)) return violation(card->index, INVALID_PTX, "%s", message);
  if (program.target > settings.capability ||
      (program.is_target_specific && program.target != settings.capability)) {
    return violation(card->index, INVALID_PTX, "PTX for sm_%d%s cannot run on a card of sm_%d",
                     program.target, program.is_target_specific ? "a" : "", settings.capability);
  }
  *module = create_module(card, program);
  if (settings.profiles) log_ptx(*module, ptx);
  return SUCCESS;
}

API Status cuModuleUnload(Module *module) {
  NEEDS_INIT;
  return destroy_handle(module, MODULE);
}

API Status cuModuleGetFunction(Function **function, Module *module, const char *name) {
  NEEDS_INIT;
  return find_function(module, name, function);
}

API Status cuFuncSetAttribute(Function *function, int attribute, int value) {
  enum { MAX_DYNAMIC_SHARED_SIZE_BYTES = 8 };
  NEEDS_INIT;
  TRY(check_handle(function, FUNCTION));
  int card = function->handle.card->index;
  if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    return violation(card, INVALID_VALUE, "unknown function attribute %d", attribute);
  }
  if (value < 0 || value + function->kernel->static_shared_bytes > max_shared_bytes()) {
    return violation(card, INVALID_VALUE, "kernel %s asks for %d bytes of shared memory",
                     function->kernel->name, value);
  }
  function->max_dynamic_shared_bytes = value;
  return SUCCESS;
}

API Status cuFuncGetAttribute(int *value, int attribute, Function *function) {
  enum { PTX_VERSION = 5 };  // Despite its name, this is the PTX's target: 90 for sm_90.
  NEEDS_INIT;
  TRY(check_handle(function, FUNCTION));
  if (attribute != PTX_VERSION) {
    return violation(function->handle.card->index, INVALID_VALUE, "unknown function attribute %d",
                     attribute);
  }
  *value = function->module->program.target;
  return SUCCESS;
}

API Status cuLaunchKernel(Function *function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                          u32 block_y, u32 block_z, u32 shared_bytes, Stream *stream, void **params,
                          void **extra) {
  NEEDS_INIT;
  Launch launch = {.grid = {grid_x, grid_y, grid_z},
                   .block = {block_x, block_y, block_z},
                   .dynamic_shared_bytes = shared_bytes};
  return queue_launch(stream, function, &launch, params);
}

// IREE looks these up when it starts, but calls them only in modes that sharkrun does not use.

REFUSE(cuCtxCreate_v2)
REFUSE(cuCtxDestroy_v2)
REFUSE(cuEventElapsedTime)
REFUSE(cuGraphAddEventRecordNode)
REFUSE(cuLaunchHostFunc)
REFUSE(cuModuleGetGlobal_v2)

// Gives the newest version of a call, except that edges have data only from CUDA 12.3. The
// library finds itself by its SONAME.
API Status cuGetProcAddress(const char *name, void **function, int version, u64 flags) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  char versioned[128];
  snprintf(versioned, sizeof versioned, "%s_v2", name);
  bool is_of_edges = strstr(name, "Edges") || strstr(name, "Dependencies");
  *function = is_of_edges && version < 12030 ? NULL : dlsym(library, versioned);
  if (!*function) *function = dlsym(library, name);
  dlclose(library);
  if (*function) return SUCCESS;
  ENTER;
  return violation(-1, NOT_FOUND, "unknown driver call %s: the emulator does not have it", name);
}
