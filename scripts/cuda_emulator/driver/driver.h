// The emulated cards, which cuda.c and hip.c present under each vendor's names.
//
// One lock guards all the state. Each API call takes it with ENTER, and everything declared here
// expects it to be held. It is dropped while queued work runs and while a thread waits.
#pragma once

#include <pthread.h>

#include "../ptx/list.h"
#include "../ptx/ptx.h"

// The values of CUresult that the emulator returns. hipError_t gives them the same numbers.
#define STATUSES(X)                                                                             \
  X(INVALID_VALUE, 1, "hipErrorInvalidValue", "invalid argument")                               \
  X(OUT_OF_MEMORY, 2, "hipErrorOutOfMemory", "out of memory")                                   \
  X(NOT_INITIALIZED, 3, "hipErrorNotInitialized", "initialization error")                       \
  X(NO_DEVICE, 100, "hipErrorNoDevice", "no capable device is detected")                        \
  X(INVALID_DEVICE, 101, "hipErrorInvalidDevice", "invalid device ordinal")                     \
  X(INVALID_IMAGE, 200, "hipErrorInvalidImage", "device kernel image is invalid")               \
  X(INVALID_CONTEXT, 201, "hipErrorInvalidContext", "invalid device context")                   \
  X(INVALID_PTX, 218, "hipErrorInvalidKernelFile", "a PTX JIT compilation failed")              \
  X(INVALID_HANDLE, 400, "hipErrorInvalidHandle", "invalid resource handle")                    \
  X(NOT_FOUND, 500, "hipErrorNotFound", "named symbol not found")                               \
  X(NOT_READY, 600, "hipErrorNotReady", "device not ready")                                     \
  X(ILLEGAL_ADDRESS, 700, "hipErrorIllegalAddress", "an illegal memory access was encountered") \
  X(PEER_ACCESS_ALREADY_ENABLED, 704, "hipErrorPeerAccessAlreadyEnabled",                       \
    "peer access is already enabled")                                                           \
  X(CONTEXT_IS_DESTROYED, 709, "hipErrorContextIsDestroyed", "context is destroyed")            \
  X(HOST_MEMORY_ALREADY_REGISTERED, 712, "hipErrorHostMemoryAlreadyRegistered",                 \
    "part or all of the requested memory range is already mapped")                              \
  X(HOST_MEMORY_NOT_REGISTERED, 713, "hipErrorHostMemoryNotRegistered",                         \
    "pointer does not correspond to a registered memory region")                                \
  X(MISALIGNED_ADDRESS, 716, "hipErrorUnknown", "misaligned address")                           \
  X(LAUNCH_FAILED, 719, "hipErrorLaunchFailure", "unspecified launch failure")                  \
  X(NOT_SUPPORTED, 801, "hipErrorNotSupported", "operation not supported")                      \
  X(LOSSY_QUERY, 402, "hipErrorUnknown", "attempted introspection would be lossy")             \
  X(UNKNOWN, 999, "hipErrorUnknown", "unknown error")

#define STATUS_VALUE(name, value, hip_name, description) name = value,
typedef enum { SUCCESS = 0, STATUSES(STATUS_VALUE) } Status;

#define TRY(call)                \
  do {                           \
    Status failure = (call);     \
    if (failure) return failure; \
  } while (0)

#define API __attribute__((visibility("default")))

enum { MAX_CARDS = 16 };

// process.c: the settings, the lock, the log and the reports.

typedef enum { KERNEL_FAULT, FAILED_ALLOCATION, LOST_CARD, NUM_INJECTIONS } Injection;

typedef struct {
  int num_cards;
  u64 card_bytes;
  int capability;  // 90 for 9.0.
  bool runs_kernels;
  bool holds;
  bool profiles;
  Sampling sampling;
} Settings;

extern Settings settings;
extern pthread_mutex_t driver_lock;
extern _Thread_local const char *current_call;

int enter_call(const char *name);
void leave_call(int *unused);
#define ENTER __attribute__((cleanup(leave_call), unused)) int entered = enter_call(__func__)

// Counts one more chance for an injection, among all the command's processes. True for the Nth.
bool is_injected(Injection injection);
// `fields` formats the JSON members after "event", each with a comma before it.
void log_event(int card, const char *event, const char *fields, ...)
    __attribute__((format(printf, 3, 4)));
// Reports a bug in the program or in its kernels, which fails the command. Returns `status`.
Status violation(int card, Status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

// Defines an API call that the emulator lacks. Callers may look it up, but may not call it.
#define REFUSE(name)                                                                           \
  API Status name(void) {                                                                      \
    ENTER;                                                                                     \
    return violation(-1, NOT_SUPPORTED, "unknown driver call: the emulator does not have it"); \
  }

// cards.c: cards, their contexts, and the objects that belong to them.

typedef enum {
  STREAM = 1,
  EVENT,
  MODULE,
  FUNCTION,
  POOL,
  GRAPH,
  GRAPH_EXEC,
  NUM_HANDLE_KINDS,
} HandleKind;

// A card and its primary context, which is the only one that it has.
typedef struct {
  int index;
  int num_retains;
  Status error;  // After a fault, every call that uses the card returns this.
  bool is_lost;
  u32 peers;  // A bit for each card whose memory this one's kernels may touch.
  u64 bytes_in_use;
  int num_alive[NUM_HANDLE_KINDS];
} Card;

// The start of every object. None is ever freed, so that a use after its destruction is caught.
typedef struct {
  HandleKind kind;
  bool is_destroyed;
  Card *card;
} Handle;

extern Card cards[MAX_CARDS];

Status find_card(int index, Card **card);
Status retain_context(int index, Card **context);
Status release_context(int index);
Card *current_context(void);  // May be NULL.
Status set_context(Card *context);
Status push_context(Card *context);
Status pop_context(Card **context);
// Gives the calling thread's card, if it has a live context and the card has not faulted.
Status usable_card(Card **card);
Status enable_peer_access(Card *card, Card *peer);

void *create_handle(HandleKind kind, Card *card, size_t size);
Status check_handle(const void *handle, HandleKind kind);
Status destroy_handle(void *handle, HandleKind kind);
void report_leaks(void);

// memory.c

typedef enum { DEVICE, POOLED, MANAGED, PINNED, REGISTERED } MemoryKind;

typedef struct {
  int type;
  int card;
} Location;

typedef struct {
  int allocation_type;
  int handle_types;
  Location location;
} PoolProperties;  // The start of CUmemPoolProps and of hipMemPoolProps.

typedef struct {
  Handle handle;
  u32 accessors;  // A bit for each card that may touch the pool's memory.
  u64 release_threshold;
  u64 peak_bytes;
  u64 bytes_in_use;
} Pool;

typedef struct {
  u64 start;
  u64 size;
  char *host;
  MemoryKind kind;
  Card *card;
  Pool *pool;
  bool is_read_only;
  bool is_freed;  // The program has freed it, perhaps in a stream's order.
  bool is_gone;   // The free has taken effect.
  int num_references;
} Allocation;

Status allocate(Card *card, MemoryKind kind, Pool *pool, u64 size, u64 *address);
Status register_memory(Card *card, void *host, u64 size, bool is_read_only);
Status unregister_memory(u64 address);
Status device_pointer_of(u64 host, u64 *address);
Status create_pool(int card_index, Pool **pool);
Status set_pool_attribute(Pool *pool, int attribute, const u64 *value);
Status get_pool_attribute(Pool *pool, int attribute, u64 *value);
Allocation *find_allocation(u64 address);  // May be NULL.
bool is_card_address(u64 address);
bool is_on_host(const Allocation *allocation);
bool kernels_can_reach(const Card *card, const Allocation *allocation);
// A free has two halves, since one in a stream's order takes effect later. `kinds` has a bit for
// each kind of memory that the call may free.
Status begin_free(u64 address, u32 kinds, Allocation **allocation);
void finish_free(Allocation *allocation);
Status free_memory(u64 address, u32 kinds);
#define CARD_MEMORY (1 << DEVICE | 1 << POOLED | 1 << MANAGED)
// Queued work holds a reference, which keeps the host's memory behind an allocation mapped.
Allocation *add_reference(Allocation *allocation);
void drop_reference(Allocation *allocation);
void report_leaked_memory(const Card *card);

// streams.c

typedef struct Stream Stream;
typedef struct Work Work;

// Something queued on a stream. `run` is called even if the card has faulted, so that it can
// release what the work holds. It drops the lock for anything slow.
struct Work {
  Work *next;
  void (*run)(Work *work, Stream *stream);
  // Under --hold, these are set on the first work of a submission with kernels:
  u64 held_until;  // How many submissions with kernels the stream must have had.
  u64 held_submission;
};

struct Stream {
  Handle handle;
  Stream *next;  // Among all streams.
  Work *first;
  Work *last;
  u64 num_queued;
  u64 num_done;
  bool is_running;
  Machine *machine;
  // A submission is the work up to an event record. These describe the one that is still open:
  Work *open_work;  // Its first work that has not begun.
  bool has_open_work;
  bool has_open_kernels;
  u64 last_submission;
  u64 num_kernel_submissions;
};

typedef struct {
  Handle handle;
  Stream *stream;  // NULL until it is recorded.
  u64 position;
  u64 submission;
  bool was_polled;
} Event;

Status create_stream(Card *card, Stream **stream);
Status destroy_stream(Stream *stream);
void enqueue(Stream *stream, Work *work);
Status record_event(Event *event, Stream *stream);
Status wait_on_stream(Stream *stream, Event *event);
Status query_event(Event *event);
Status synchronize_event(Event *event);
Status synchronize_stream(Stream *stream);
Status synchronize_card(Card *card);

// transfers.c

Status queue_copy(Stream *stream, u64 destination, u64 source, u64 size);
Status queue_fill(Stream *stream, u64 destination, u32 value, int value_bytes, u64 count);
Status allocate_in_order(Stream *stream, Pool *pool, u64 size, u64 *address);
Status queue_free(Stream *stream, u64 address);

// launches.c

typedef struct {
  Handle handle;
  Program program;
  int number;  // In its process, for the log.
} Module;

typedef struct {
  Handle handle;
  Module *module;
  const Kernel *kernel;
  u32 max_dynamic_shared_bytes;
} Function;

// An H100's limits.
enum {
  MAX_THREADS = 1024,
  MAX_BLOCK_Z = 64,
  MAX_GRID_X = 0x7FFFFFFF,
  MAX_GRID_YZ = 65535,
  DEFAULT_SHARED_BYTES = 48 << 10,
  OPT_IN_SHARED_BYTES = 227 << 10,
};

Module *create_module(Card *card, Program program);
void log_ptx(const Module *module, const char *ptx);
Status find_function(Module *module, const char *name, Function **function);
// `launch` has the shape, and `params` points at each argument.
Status check_arguments(Function *function, const Launch *launch, void *const *params);
void copy_params(const Kernel *kernel, void *const *params, Launch *launch);
Status queue_launch(Stream *stream, Function *function, const Launch *launch, void *const *params);

// graphs.c

typedef enum { KERNEL_NODE = 0, COPY_NODE = 1, FILL_NODE = 2, EMPTY_NODE = 5 } NodeType;
typedef struct Graph Graph;

// Like a handle, it is never freed.
typedef struct {
  Graph *graph;
  u32 index;  // In the order of adding.
  NodeType type;
  // Of a kernel:
  Function *function;
  Launch launch;
  void *params[MAX_PARAMS];  // These point at the arguments in the graph's own node.
  // Of a copy or a fill:
  u64 destination;
  u64 source;
  u64 count;
  u32 value;
  int value_bytes;
} Node;

// CUgraphEdgeData
typedef struct {
  u8 from_port;
  u8 to_port;
  u8 type;
  u8 reserved[5];
} EdgeData;

typedef struct {
  Node *from;
  Node *to;
  EdgeData data;
} Edge;

struct Graph {
  Handle handle;
  LIST(Node *) nodes;
  LIST(Edge) edges;
};

typedef struct {
  Handle handle;
  LIST(Node) nodes;  // In the order in which they run.
  u32 num_programmatic_edges;
} GraphExec;

Status add_node(Graph *graph, Node described, Node *const *parents, size_t num_parents,
                Node **node);
Status check_node(const Node *node);
Status add_edge(Graph *graph, Edge edge);
Status remove_edge(Graph *graph, Edge edge);
bool is_plain_edge(EdgeData data);
Status instantiate_graph(Graph *graph, GraphExec **exec);
Status destroy_graph_exec(GraphExec *exec);
Status launch_graph(GraphExec *exec, Stream *stream);

// hip_code_object.c

// Returns what is wrong with the image, or NULL.
const char *read_code_object(const char *image, Program *program);
